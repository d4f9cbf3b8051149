cmake_minimum_required(VERSION 3.24)
project(nybble VERSION 0.1.0 LANGUAGES CXX)

option(NYBBLE_TESTS "Build the tests" ON)
option(NYBBLE_PYTHON "Build the Python package, which needs nanobind" OFF)
option(NYBBLE_WERROR "Treat compiler warnings as errors" OFF)
set(NYBBLE_CUDA_ARCHITECTURES "" CACHE STRING
    "CUDA targets, such as 90a or 80;90a;120f, or native. Empty builds no CUDA back end")
set(NYBBLE_HIP_ARCHITECTURES "" CACHE STRING
    "HIP targets, such as gfx942 or gfx90a;gfx942;gfx950, or native. Empty builds no HIP back end")
include(cmake/detect_gpus.cmake)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/deps.cmake)
include(cmake/layers.cmake)

foreach(layer core ops checkpoint catalog backends conformance timing plan text models engine
              server cli library)
  add_subdirectory(src/${layer})
endforeach()
if(NYBBLE_PYTHON)
  add_subdirectory(src/python)
endif()
include(cmake/install.cmake)

if(NYBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

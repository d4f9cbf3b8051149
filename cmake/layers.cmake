# Each folder under src/ is one static library, and each folder under tests/ one test program.

find_program(NYBBLE_CCACHE ccache)
if(NYBBLE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${NYBBLE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${NYBBLE_CCACHE})
endif()

set(NYBBLE_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND NYBBLE_WARNINGS -Wno-restrict)  # It misfires inside std::string.
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NYBBLE_UNITY)
  list(APPEND NYBBLE_WARNINGS -Wno-subobject-linkage)  # It takes a unit's files for headers.
endif()
if(NYBBLE_WERROR)
  list(APPEND NYBBLE_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${NYBBLE_WARNINGS}>")
if(NYBBLE_UNITY)
  # A unit includes its files by their whole paths. In __FILE__, those would keep ccache from finding
  # the objects of another checkout.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
endif()

# nybble_layer(NAME libraries...) builds nybble_NAME from the .cpp files in and below this folder.
function(nybble_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(nybble_${name} STATIC ${sources})
  target_include_directories(nybble_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(nybble_${name} PUBLIC ${ARGN})
endfunction()

# nybble_test(NAME libraries...) builds NAME_test from the .cpp files in this folder.
function(nybble_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX /harness.cpp$)  # A library, for other folders' tests too.
  add_executable(${name}_test ${sources})
  target_compile_options(${name}_test PRIVATE -O0)  # Test bodies cost more to optimize than to run.
  target_link_libraries(${name}_test PRIVATE nybble_test_support ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# nybble._core. The build folder's python/ holds the whole package, for PYTHONPATH.

find_package(Python 3.10 COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
if(NOT Python_FOUND)
  message(FATAL_ERROR "The Python package needs Python's headers. On Debian, install python3-dev.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir ERROR_QUIET
                OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT nanobind_folder)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no nanobind. Run `make python`, or set "
                      "NYBBLE_PYTHON=OFF.")
endif()
set(nanobind_DIR ${nanobind_folder} CACHE PATH "" FORCE)  # pip builds in a new place each time.
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/nybble)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(nybble_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(nybble_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(nybble_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybble_python PRIVATE nybble_library fmt::fmt nlohmann_json::nlohmann_json)
target_link_options(nybble_python PRIVATE LINKER:--as-needed)

file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/nybble/*)
foreach(entry ${entries})
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

find_package(CLI11 REQUIRED)

# The commands are a library, so that tests can call them.
file(GLOB commands CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM commands ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(nybble_cli STATIC ${commands})
target_link_libraries(nybble_cli PUBLIC nybble_server nybble_conformance nybble_backends
                      PRIVATE CLI11::CLI11)
set_source_files_properties(output.cpp PROPERTIES
                            COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")
# Parsing flags takes no time, and optimizing the parser takes most of a minute.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli)
if(TARGET nybble_cuda)
  add_dependencies(nybble nybble_cuda)
endif()

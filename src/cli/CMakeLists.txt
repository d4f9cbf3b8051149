find_package(CLI11 REQUIRED)
find_path(YAML_INCLUDE_DIR yaml.h REQUIRED)
find_library(YAML_LIBRARY yaml REQUIRED)

# The commands are a library, so that tests can call them.
file(GLOB commands CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM commands ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(nybble_cli STATIC ${commands})
target_link_libraries(nybble_cli PUBLIC nybble_server nybble_selftest nybble_kernels
                      PRIVATE CLI11::CLI11 ${YAML_LIBRARY})
target_include_directories(nybble_cli SYSTEM PRIVATE ${YAML_INCLUDE_DIR})
set_source_files_properties(output.cpp PROPERTIES
                            COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")
# Parsing flags takes no time, and optimizing the parser takes most of a minute. Not -O0: the linker
# would keep these files' copies of std::string and of the JSON parser for the whole program.
set_source_files_properties(command_line.cpp config_file.cpp flag_json.cpp generation_flags.cpp
                            PROPERTIES COMPILE_OPTIONS -Og)

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli)
if(TARGET nybble_cuda)
  add_dependencies(nybble nybble_cuda)
endif()

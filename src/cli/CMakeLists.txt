# The commands are a library, so that tests can call them.
file(GLOB commands CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM commands ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(nybble_cli STATIC ${commands})
target_link_libraries(nybble_cli PUBLIC nybble_server nybble_options nybble_selftest nybble_kernels)
# Its header only. A copy that was linked in would bring a second curses into every Python process,
# which knows nothing of the system's terminals.
find_path(LIBEDIT_INCLUDE_DIR histedit.h REQUIRED)
target_include_directories(nybble_cli SYSTEM PRIVATE ${LIBEDIT_INCLUDE_DIR})
# It includes fmt's formatters, which must come before their first use.
set_source_files_properties(explain.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli)
if(TARGET nybble_cuda)
  add_dependencies(nybble nybble_cuda)
endif()

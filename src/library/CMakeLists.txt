# libnybble.so: every layer, and the API of include/nybble. The installed program and the Python
# module share it, and with it the times that `nybble tune` measured.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(nybble_library SHARED ${sources})
set_target_properties(nybble_library PROPERTIES OUTPUT_NAME nybble EXPORT_NAME nybble)
target_include_directories(nybble_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

set(layers cli server options frontend engine models cache text graph selftest timing kernels catalog device ops
           checkpoint media base)
list(TRANSFORM layers PREPEND nybble_)
foreach(layer ${layers})
  target_sources(nybble_library PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
target_link_libraries(nybble_library PRIVATE ${layers})
# A process may hold another xgrammar, as vLLM's does.
target_link_options(nybble_library PRIVATE LINKER:--no-undefined,-Bsymbolic,--exclude-libs,ALL)
target_compile_features(nybble_library INTERFACE cxx_std_17)

# The program as it is installed. The one in the build folder's top holds all of its code itself.
add_executable(nybble_program ../cli/main.cpp)
set_target_properties(nybble_program PROPERTIES OUTPUT_NAME nybble
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(nybble_program PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybble_program PRIVATE nybble_library)

foreach(kind cuda hip)
  if(TARGET nybble_${kind})
    # It has copies of the lowest layers, whose globals must stay apart from the library's.
    target_link_options(nybble_${kind} PRIVATE LINKER:-Bsymbolic)
    add_dependencies(nybble_library nybble_${kind})
  endif()
endforeach()

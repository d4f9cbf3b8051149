# libnybble.so: every layer, and the API of include/nybble. The installed program and the Python
# module share it, and with it the times that `nybble tune` measured.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(nybble_library SHARED ${sources})
set_target_properties(nybble_library PROPERTIES OUTPUT_NAME nybble EXPORT_NAME nybble)
target_include_directories(nybble_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

set(layers cli server engine models text plan conformance timing backends backend catalog ops
           checkpoint core)
list(TRANSFORM layers PREPEND nybble_)
foreach(layer ${layers})
  target_sources(nybble_library PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
target_link_libraries(nybble_library PRIVATE ${layers})
# A process may hold another xgrammar, as vLLM's does.
target_link_options(nybble_library PRIVATE LINKER:--no-undefined,-Bsymbolic,--exclude-libs,ALL)
foreach(kind cuda hip)
  if(TARGET nybble_${kind})
    add_dependencies(nybble_library nybble_${kind})
  endif()
endforeach()

# The GPU kernel sources, compiled for the host against a software model of a wave.

set(backends ${PROJECT_SOURCE_DIR}/src/backends)
file(GLOB portable CONFIGURE_DEPENDS ${backends}/gpu/*.cpp)
file(GLOB sm80 CONFIGURE_DEPENDS ${backends}/cuda/sm80/*.cpp)

function(nybble_model_test lanes)
  set(name gpu_model${lanes})
  add_library(nybble_${name} STATIC fibers.cpp ${portable})
  target_compile_definitions(nybble_${name} PUBLIC NYBBLE_MODEL_LANES=${lanes}
                             NYBBLE_GPU_PLATFORM="backends/gpu/model_platform.h")
  target_compile_options(nybble_${name} PUBLIC -fno-strict-aliasing)
  target_link_libraries(nybble_${name} PUBLIC nybble_test_support nybble_conformance)
  add_executable(${name}_test model_test.cpp ${ARGN})
  target_link_libraries(${name}_test PRIVATE nybble_${name})
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

nybble_model_test(64 stream_k_test.cpp)
nybble_model_test(32 ${sm80} sm80_model.cpp)

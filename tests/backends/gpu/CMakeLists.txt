# The GPU kernel sources, compiled for the host against a software model of a wave.

set(backends ${PROJECT_SOURCE_DIR}/src/backends)

function(nybble_model_test lanes)
  set(name gpu_model${lanes})
  add_executable(${name}_test model_test.cpp fibers.cpp ${ARGN})
  target_compile_definitions(${name}_test PRIVATE NYBBLE_MODEL_LANES=${lanes}
                             NYBBLE_GPU_PLATFORM="backends/gpu/model_platform.h")
  # A fortified longjmp refuses to change stacks.
  target_compile_options(${name}_test PRIVATE -fno-strict-aliasing -U_FORTIFY_SOURCE)
  target_link_libraries(${name}_test PRIVATE nybble_test_support nybble_conformance)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

file(GLOB portable CONFIGURE_DEPENDS ${backends}/gpu/*.cpp)
file(GLOB sm80 CONFIGURE_DEPENDS ${backends}/cuda/sm80/*.cpp)
nybble_model_test(64 ${portable} stream_k_test.cpp)
nybble_model_test(32 ${portable} ${sm80} sm80_model.cpp)

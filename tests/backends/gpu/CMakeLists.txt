# The GPU kernel sources, compiled for the host against a software model of a wave.

set(backends ${PROJECT_SOURCE_DIR}/src/backends)
file(GLOB portable CONFIGURE_DEPENDS ${backends}/gpu/*.cpp)
file(GLOB sm80 CONFIGURE_DEPENDS ${backends}/cuda/sm80/*.cpp ${backends}/cuda/tiles/*.cpp)

foreach(lanes 32 64)
  set(name nybble_gpu_model${lanes})
  add_library(${name} STATIC fibers.cpp ${portable})
  target_compile_definitions(${name} PUBLIC NYBBLE_MODEL_LANES=${lanes}
                             NYBBLE_GPU_PLATFORM="backends/gpu/model_platform.h")
  target_compile_options(${name} PUBLIC -fno-strict-aliasing)
  target_link_libraries(${name} PUBLIC nybble_test_support nybble_conformance)
endforeach()

# ../hip has the tests at 64 lanes.
add_executable(sm80_model_test model_test.cpp stream_k_test.cpp sm80_model.cpp ${sm80})
target_link_libraries(sm80_model_test PRIVATE nybble_gpu_model32)
add_test(NAME sm80_model COMMAND sm80_model_test)

# These need a card, so `make test-gpu` runs them and ctest does not.
foreach(device cuda hip)
  if(TARGET nybble_${device})
    add_executable(${device}_test runtime_test.cpp)
    target_compile_definitions(${device}_test PRIVATE NYBBLE_TEST_DEVICE="${device}")
    target_link_libraries(${device}_test PRIVATE nybble_test_support nybble_backends)
    add_dependencies(${device}_test nybble_${device})
  endif()
endforeach()

# The GPU kernel sources, compiled for the host against an emulator of a wave.

set(kernels ${PROJECT_SOURCE_DIR}/src/kernels)
file(GLOB portable CONFIGURE_DEPENDS ${kernels}/gpu/*.cpp)
file(GLOB_RECURSE nvidia CONFIGURE_DEPENDS ${kernels}/cuda/*.cpp)

foreach(lanes 32 64)
  set(name nybble_gpu_emulator${lanes})
  add_library(${name} STATIC fibers.cpp ${portable})
  target_compile_definitions(${name} PUBLIC NYBBLE_EMULATOR_LANES=${lanes}
                             NYBBLE_GPU_PLATFORM="kernels/gpu/emulator_platform.h")
  target_compile_options(${name} PUBLIC -fno-strict-aliasing)
  target_link_libraries(${name} PUBLIC nybble_test_support nybble_selftest)
endforeach()

add_library(nybble_nvidia_emulator STATIC ${nvidia} sm80_emulator.cpp sm120_emulator.cpp
            tma_emulator.cpp other_gpus_emulator.cpp)
target_link_libraries(nybble_nvidia_emulator PUBLIC nybble_gpu_emulator32)
target_compile_definitions(nybble_nvidia_emulator PUBLIC
                           NYBBLE_EMULATED_SM120="kernels/gpu/emulated_sm120.h")

add_library(nybble_other_gpus_tests OBJECT other_gpus_test.cpp)
target_link_libraries(nybble_other_gpus_tests PUBLIC nybble_engine_harness)
target_compile_options(nybble_other_gpus_tests PRIVATE -O0)

# ../hip has the tests at 64 lanes.
add_executable(nvidia_emulator_test block_sizes_test.cpp stream_k_test.cpp emulated_sm120_test.cpp
               collectives_test.cpp)
target_link_libraries(nvidia_emulator_test PRIVATE nybble_other_gpus_tests nybble_nvidia_emulator)
target_compile_options(nvidia_emulator_test PRIVATE -O0)
add_test(NAME nvidia_emulator COMMAND nvidia_emulator_test)

# These need a GPU, so `make test-gpu` runs them and ctest does not.
foreach(device cuda hip)
  if(TARGET nybble_${device})
    add_executable(${device}_test runtime_test.cpp library_test.cpp)
    target_compile_definitions(${device}_test PRIVATE NYBBLE_TEST_DEVICE="${device}")
    target_link_libraries(${device}_test PRIVATE nybble_test_support nybble_kernels nybble_timing)
    add_dependencies(${device}_test nybble_${device})
  endif()
endforeach()
get_property(emulated_objects GLOBAL PROPERTY NYBBLE_EMULATED_OBJECTS)
if(emulated_objects)
  add_executable(other_gpus_test)
  target_link_libraries(other_gpus_test PRIVATE nybble_other_gpus_tests ${emulated_objects})
endif()

# The GPU kernel sources, compiled for the host against a software model of a wave.

set(kernels ${PROJECT_SOURCE_DIR}/src/kernels)
file(GLOB portable CONFIGURE_DEPENDS ${kernels}/gpu/*.cpp)
file(GLOB_RECURSE nvidia CONFIGURE_DEPENDS ${kernels}/cuda/*.cpp)

foreach(lanes 32 64)
  set(name nybble_gpu_model${lanes})
  add_library(${name} STATIC fibers.cpp ${portable})
  target_compile_definitions(${name} PUBLIC NYBBLE_MODEL_LANES=${lanes}
                             NYBBLE_GPU_PLATFORM="kernels/gpu/model_platform.h")
  target_compile_options(${name} PUBLIC -fno-strict-aliasing)
  target_link_libraries(${name} PUBLIC nybble_test_support nybble_selftest)
endforeach()

add_library(nybble_nvidia_model STATIC ${nvidia} sm80_model.cpp sm120_model.cpp
            bulk_copies_model.cpp cards_on_model.cpp)
target_link_libraries(nybble_nvidia_model PUBLIC nybble_gpu_model32)
target_compile_definitions(nybble_nvidia_model PUBLIC
                           NYBBLE_SM120_TWINS="kernels/gpu/sm120_twins.h")

add_library(nybble_cards_tests OBJECT cards_test.cpp)
target_link_libraries(nybble_cards_tests PUBLIC nybble_engine_harness)
target_compile_options(nybble_cards_tests PRIVATE -O0)

# ../hip has the tests at 64 lanes.
add_executable(nvidia_model_test model_test.cpp stream_k_test.cpp twins_test.cpp)
target_link_libraries(nvidia_model_test PRIVATE nybble_cards_tests nybble_nvidia_model)
target_compile_options(nvidia_model_test PRIVATE -O0)
add_test(NAME nvidia_model COMMAND nvidia_model_test)

# These need a card, so `make test-gpu` runs them and ctest does not.
foreach(device cuda hip)
  if(TARGET nybble_${device})
    add_executable(${device}_test runtime_test.cpp)
    target_compile_definitions(${device}_test PRIVATE NYBBLE_TEST_DEVICE="${device}")
    target_link_libraries(${device}_test PRIVATE nybble_test_support nybble_kernels nybble_timing)
    add_dependencies(${device}_test nybble_${device})
  endif()
endforeach()
get_property(twin_objects GLOBAL PROPERTY NYBBLE_TWIN_OBJECTS)
if(twin_objects)
  add_executable(hopper_twins_test)
  target_link_libraries(hopper_twins_test PRIVATE nybble_cards_tests ${twin_objects})
endif()

foreach(layer catalog selftest timing)
  add_subdirectory(${layer})
endforeach()

find_package(hwy 1.4 REQUIRED CONFIG)
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
add_library(nybble_kernels STATIC open.cpp ${cpu_sources})
target_link_libraries(nybble_kernels PUBLIC nybble_catalog
                      PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
# A multiply-add that the compiler fused in one loop and not in another would make a row's result
# depend on its batch.
target_compile_options(nybble_kernels PRIVATE -ffp-contract=off)
# Highway compiles each kernel once for each of these that the architecture has, and for its
# baseline. The kernels keep vectors in arrays, which rules out the scalable instruction sets.
target_compile_definitions(nybble_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_SSE2|HWY_AVX2|HWY_AVX3|HWY_AVX3_DL|HWY_ALL_NEON|HWY_EMU128))"
  HWY_BROKEN_EMU128=0)

if(NYBBLE_CUDA_ARCHITECTURES)
  add_subdirectory(cuda)
endif()
if(NYBBLE_HIP_ARCHITECTURES)
  add_subdirectory(hip)
endif()

add_library(nybble_backend STATIC backend.cpp)
target_link_libraries(nybble_backend PUBLIC nybble_catalog)

find_package(hwy 1.4 REQUIRED CONFIG)
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
add_library(nybble_backends STATIC open.cpp ${cpu_sources})
target_link_libraries(nybble_backends PUBLIC nybble_backend
                      PRIVATE nybble_ops hwy::hwy hwy::hwy_contrib ${CMAKE_DL_LIBS})
# A multiply-add that the compiler fused in one loop and not in another would make a row's result
# depend on its batch.
target_compile_options(nybble_backends PRIVATE -ffp-contract=off)

if(NYBBLE_CUDA_ARCHITECTURES)
  add_subdirectory(cuda)
endif()

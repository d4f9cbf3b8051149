# The CDNA kernel sources, on the software model of a 64-lane wave.

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/hip/cdna/*.cpp)
add_library(nybble_cdna_model STATIC cdna_model.cpp ${kernels})
target_link_libraries(nybble_cdna_model PUBLIC nybble_gpu_model64 nybble_plan)

add_executable(cdna_model_test conformance_test.cpp)
target_link_libraries(cdna_model_test PRIVATE nybble_cdna_model)
target_compile_options(cdna_model_test PRIVATE -O0)
add_test(NAME cdna_model COMMAND cdna_model_test)

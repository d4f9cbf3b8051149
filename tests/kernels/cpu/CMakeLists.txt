find_package(hwy REQUIRED CONFIG)
nybble_test(cpu nybble_kernels nybble_selftest hwy::hwy)

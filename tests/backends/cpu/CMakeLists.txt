find_package(hwy REQUIRED CONFIG)
nybble_test(cpu nybble_backends nybble_conformance hwy::hwy)

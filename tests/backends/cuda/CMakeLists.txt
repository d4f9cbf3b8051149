# It needs a GPU, so `make test-gpu` runs it and ctest does not.
if(TARGET nybble_cuda)
  add_executable(cuda_test runtime_test.cpp)
  target_link_libraries(cuda_test PRIVATE nybble_test_support nybble_backends)
  add_dependencies(cuda_test nybble_cuda)
endif()

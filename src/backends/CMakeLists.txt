add_library(nybble_backend STATIC backend.cpp)
target_link_libraries(nybble_backend PUBLIC nybble_catalog)

if(NYBBLE_CUDA_ARCHITECTURES)
  add_subdirectory(cuda)
endif()

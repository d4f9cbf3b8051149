# libnybble_cuda.so, which the program loads at run time.

set(CMAKE_CUDA_ARCHITECTURES 80)  # Older CMake rejects a name like 120f, but only in this step.
enable_language(CUDA)
list(TRANSFORM NYBBLE_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
find_package(CUDAToolkit 12.8 REQUIRED)

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake learnt this in 3.25.2.

set(flags -O2 --expt-relaxed-constexpr
          -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-fno-strict-aliasing)
if(NYBBLE_WERROR)
  list(APPEND flags -Werror=all-warnings -Xcompiler=-Werror)
endif()
set(CMAKE_CUDA_FLAGS_RELEASE "")

add_library(nybble_cuda_settings INTERFACE)
target_compile_options(nybble_cuda_settings INTERFACE ${flags})
target_compile_definitions(nybble_cuda_settings INTERFACE
                           NYBBLE_GPU_PLATFORM="backends/cuda/platform.cuh")
target_link_libraries(nybble_cuda_settings INTERFACE nybble_backend)

# The .cpp kernels also build for the host, where the tests run them on a software model.
file(GLOB sources CONFIGURE_DEPENDS *.cu sm80/*.cpp tiles/*.cpp ../gpu/*.cpp)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
add_library(nybble_cuda MODULE ${sources})
target_link_libraries(nybble_cuda PRIVATE nybble_cuda_settings CUDA::cublasLt)
target_link_options(nybble_cuda PRIVATE LINKER:--no-undefined)
list(JOIN NYBBLE_CUDA_ARCHITECTURES " " targets)
set_source_files_properties(runtime.cu PROPERTIES
                            COMPILE_DEFINITIONS NYBBLE_CUDA_TARGETS="${targets}")

if(90a IN_LIST NYBBLE_CUDA_ARCHITECTURES)
  file(GLOB sources CONFIGURE_DEPENDS sm90/*.cu)
  add_library(nybble_cuda_sm90 OBJECT ${sources})
  set_target_properties(nybble_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(nybble_cuda_sm90 PRIVATE nybble_cuda_settings)
  target_link_libraries(nybble_cuda PRIVATE nybble_cuda_sm90)
  target_compile_definitions(nybble_cuda PRIVATE NYBBLE_HAS_SM90)
endif()

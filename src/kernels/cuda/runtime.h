// The CUDA back end: its device and kernels.
#pragma once

#include "kernels/cuda/cublas.h"
#include "kernels/gpu/stream_backend.h"

namespace nybble::gpu {

struct CudaRuntime {
  static cudaError_t allocate_pinned(void** memory, size_t bytes) {
    return cudaMallocHost(memory, bytes);
  }
  static cudaError_t free_pinned(void* memory) { return cudaFreeHost(memory); }
  static cudaError_t instantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
    return cudaGraphInstantiate(executable, graph);
  }
  static cudaError_t upload(cudaGraphExec_t executable, cudaStream_t stream) {
    return cudaGraphUpload(executable, stream);
  }
};

class CudaBackend : public StreamBackend<CudaRuntime> {
 public:
  explicit CudaBackend(int index);
  void barrier() override { stream_.after_barrier = true; }
  void shrink_context() override;
  DeviceLimits measure_limits() override;
  void copy(void* to, const void* from, size_t bytes) override;
  void copy_ranges(std::span<const RangeCopy> copies) override;
  void push_range(const char* name) override;
  void pop_range() override;
  void use_stream(std::optional<ForeignStream> stream) override;
  size_t stream_state_bytes() const override;
  uint64_t capture_id(void* handle) override;

 private:
  cudaStream_t own_stream_ = stream_.handle;
  DeviceMemory counters_;
  Cublas cublas_;
};

}  // namespace nybble::gpu

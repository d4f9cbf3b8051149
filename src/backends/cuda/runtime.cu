// The CUDA back end: one stream, its memory and graphs, and the library's entry point.
#include <cstring>
#include <exception>
#include <optional>

#include "backends/backend.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/measure_limits.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/gpu/pack.h"
#include "catalog/layouts.h"

namespace nybble::gpu {
namespace {

template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

// Page-locked host memory that copies pass through.
class Staging {
 public:
  static constexpr size_t kBytes = size_t{32} << 20;

  Staging() {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kBytes), "allocate page-locked host memory");
    memory_.reset(memory);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    sent_.reset(event);
  }

  // Waits until the last copy has left.
  uint8_t* claim() {
    check(cudaEventSynchronize(sent_.get()), "finish a copy");
    return static_cast<uint8_t*>(memory_.get());
  }

  void send(void* device, size_t bytes, cudaStream_t stream) {
    check(cudaMemcpyAsync(device, memory_.get(), bytes, cudaMemcpyHostToDevice, stream),
          "copy to the device");
    check(cudaEventRecord(sent_.get(), stream), "record an event");
  }

 private:
  Owned<void*, cudaFreeHost> memory_;
  Owned<cudaEvent_t, cudaEventDestroy> sent_;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(cudaGraph_t graph, cudaStream_t stream) : stream_(stream) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "instantiate a graph");
    executable_.reset(executable);
    check(cudaGraphUpload(executable, stream), "upload a graph");
  }

  void replay() override { check(cudaGraphLaunch(executable_.get(), stream_), "launch a graph"); }

 private:
  cudaStream_t stream_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

__global__ void probe() {}

DeviceInfo select_device(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail("there is no NVIDIA driver, or it is too old for CUDA {}", CUDART_VERSION / 1000);
  }
  check(status, "list the devices");
  if (index >= count) fail("there is no CUDA device {}: this machine has {}", index, count);
  check(cudaSetDevice(index), "select the device");

  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the device");
  const int capability = 10 * properties.major + properties.minor;
  if (capability < 80) {
    fail("{} is sm_{}, and Nybble needs Ampere (sm_80) or later", properties.name, capability);
  }
  if (cudaFuncAttributes attributes{}; cudaFuncGetAttributes(&attributes, probe) != cudaSuccess) {
    cudaGetLastError();
    fail("this build has code for {} and {} is sm_{}; run make on this machine",
         NYBBLE_CUDA_TARGETS, properties.name, capability);
  }
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "name the driver");
  return {DeviceKind::cuda,
          properties.name,
          format_text("sm_{}", capability),
          cuda_features(capability),
          properties.multiProcessorCount,
          properties.sharedMemPerBlockOptin,
          properties.totalGlobalMem,
          format_text("CUDA {}.{}, cuBLASLt {}", driver / 1000, driver % 1000 / 10,
                      cublasLtGetVersion())};
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : device_(select_device(index)), cublas_(queue_) {
    check(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking), "create a stream");
    stream_.reset(queue_.stream);
    queue_.device = index;
    queue_.processors = device_.processors;
    queue_.overlaps = (device_.features & kTma) != 0;  // both came with Hopper
    const size_t counter_bytes =
        sizeof(uint32_t) * Queue::kCountersPerProcessor * device_.processors;
    counters_ = allocate(counter_bytes);
    fill(counters_.get(), 0, counter_bytes);
    queue_.counters = reinterpret_cast<uint32_t*>(counters_.get());

    add(portable_launchers(queue_));
    add(tile_launchers(queue_));
    add(sm80_launchers(queue_));
#ifdef NYBBLE_HAS_SM90
    if ((device_.features & kWgmma) != 0) add(sm90_launchers(queue_));
#endif
    add({through_cublas("linear_cublaslt_bf16", false)});
    if ((device_.features & kFp8Units) == 0) return;
    add({through_cublas("linear_cublaslt_fp8", true),
         {"linear_cublaslt_requantized", [this](const OpArgs& args, Workspace workspace) {
            cublas_.linear_requantized(std::get<LinearArgs>(args), workspace);
          }}});
  }

  const DeviceInfo& device() const override { return device_; }
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  void bind_thread() override { check(cudaSetDevice(queue_.device), "select the device"); }

  size_t free_bytes() override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure its free memory");
    return free;
  }

  DeviceMemory allocate(size_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail(
          "{} cannot allocate {} MiB with {} MiB free; lower --gpu-memory-utilization, or stop "
          "other programs that use it",
          device_.name, bytes >> 20, free_bytes() >> 20);
    }
    check(status, "allocate memory");
    return {static_cast<std::byte*>(memory), [](std::byte* pointer) { cudaFree(pointer); }};
  }

  void upload(void* device, const void* host, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += Staging::kBytes) {
      const size_t count = std::min(Staging::kBytes, bytes - done);
      Staging& staging = next_staging();
      std::memcpy(staging.claim(), static_cast<const uint8_t*>(host) + done, count);
      staging.send(static_cast<uint8_t*>(device) + done, count, queue_.stream);
    }
  }

  void download(void* host, const void* device, size_t bytes) override {
    if (bytes == 0) return synchronize();
    for (size_t done = 0; done < bytes; done += Staging::kBytes) {
      const size_t count = std::min(Staging::kBytes, bytes - done);
      uint8_t* staged = next_staging().claim();
      check(cudaMemcpyAsync(staged, static_cast<const uint8_t*>(device) + done, count,
                            cudaMemcpyDeviceToHost, queue_.stream),
            "copy from the device");
      synchronize();
      std::memcpy(static_cast<uint8_t*>(host) + done, staged, count);
    }
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue_.stream), "copy memory");
  }

  void fill(void* device, int byte, size_t bytes) override {
    check(cudaMemsetAsync(device, byte, bytes, queue_.stream), "fill memory");
  }

  void synchronize() override { check(cudaStreamSynchronize(queue_.stream), "finish its work"); }

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    check(cudaStreamBeginCapture(queue_.stream, cudaStreamCaptureModeThreadLocal), "start a graph");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(queue_.stream, &graph);
    const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
    if (failure) std::rethrow_exception(failure);
    check(status, "finish a graph");
    return std::make_unique<CudaGraph>(graph, queue_.stream);
  }

  DeviceLimits measure_limits() override { return gpu::measure_limits(*this, queue_, cublas_); }

 private:
  void write_layout(const HostWeight& weight, Layout, void* destination,
                    Workspace scratch) override {
    for (const Slab& slab : cut_slabs(weight.desc, std::min(Staging::kBytes, scratch.bytes))) {
      Staging& staging = next_staging();
      gather_slab(weight, slab, staging.claim());
      staging.send(scratch.data, slab.bytes(), queue_.stream);
      pack_slab(queue_, weight.desc, slab, static_cast<const uint8_t*>(scratch.data), destination);
    }
    // Kernels fetch weights before they wait for earlier kernels, but never before a fill.
    fill(scratch.data, 0, 1);
  }

  Staging& next_staging() { return staging_[++staging_turn_ % 2]; }

  void add(const std::vector<NamedLauncher>& more) {
    launchers_.insert(launchers_.end(), more.begin(), more.end());
  }

  NamedLauncher through_cublas(std::string_view name, bool fp8) {
    return {name, [this, fp8](const OpArgs& args, Workspace workspace) {
              cublas_.linear(std::get<LinearArgs>(args), workspace, fp8);
            }};
  }

  DeviceInfo device_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Queue queue_;
  DeviceMemory counters_;
  Staging staging_[2];  // one fills while the other is copied
  unsigned staging_turn_ = 0;
  Cublas cublas_;
  std::vector<NamedLauncher> launchers_;
};

}  // namespace
}  // namespace nybble::gpu

extern "C" __attribute__((visibility("default"))) nybble::Backend* nybble_open_backend(
    int device_index, std::string* reason) {
  try {
    return new nybble::gpu::CudaBackend(device_index);
  } catch (const std::exception& error) {
    *reason = error.what();
    return nullptr;
  }
}

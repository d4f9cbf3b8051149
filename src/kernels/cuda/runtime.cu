#include "kernels/cuda/runtime.h"

#include <map>
#include <mutex>

#if __has_include(<nvtx3/nvToolsExt.h>)  // A toolkit that was installed in parts may lack it.
#include <nvtx3/nvToolsExt.h>
#endif

#include "kernels/cuda/measure_limits.h"
#include "kernels/cuda/sm120/kernels.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm89/kernels.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {
namespace {

__global__ void probe() {}

std::string version_text(int version) {
  return format_text("{}.{}", version / 1000, version % 1000 / 10);
}

// A context reserves a stack for every thread that the GPU can hold: 264 MiB on an H200.
class StackReserve {
 public:
  static void give_up(int device) {
    size_t bytes = 0;
    check(cudaDeviceGetLimit(&bytes, cudaLimitStackSize), "read the size of its stacks");
    check(cudaDeviceSetLimit(cudaLimitStackSize, 0), "free its stacks");
    const std::lock_guard lock(mutex_);
    given_up_.emplace(device, bytes);
  }

  static void restore(int device) {
    const std::lock_guard lock(mutex_);
    if (!given_up_.contains(device)) return;
    check(cudaDeviceSetLimit(cudaLimitStackSize, given_up_[device]), "reserve its stacks");
    given_up_.erase(device);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<int, size_t> given_up_;  // a thread's bytes, by device
};

DeviceInfo select_device(int index) {
  int driver = 0;  // stays 0 if there is none
  cudaDriverGetVersion(&driver);
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    if (driver == 0) fail("there is no NVIDIA driver");
    fail(
        "the NVIDIA driver runs CUDA {} at most, and this build needs {}; update the driver, or "
        "build with a CUDA toolkit that it runs, 12.8 or later",
        version_text(driver), version_text(CUDART_VERSION));
  }
  check(status, "list the devices");
  if (index >= count) fail("there is no CUDA device {}: this machine has {}", index, count);
  check(cudaSetDevice(index), "select the device");
  StackReserve::restore(index);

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
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "describe the device");
    return value;
  };
  // X11 arms the watchdog of a GPU that it draws on, also where Linux lists no connector.
  const int watchdog = attribute(cudaDevAttrKernelExecTimeout);
  // Clocks are in kHz, and memory moves data on both edges.
  const double bytes_per_second =
      2e3 * attribute(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 8;
  return {DeviceKind::cuda,
          properties.name,
          format_text("sm_{}", capability),
          cuda_features(capability),
          properties.multiProcessorCount,
          properties.sharedMemPerBlockOptin,
          properties.totalGlobalMem,
          format_text("CUDA {}, cuBLASLt {}", version_text(driver), cublasLtGetVersion()),
          format_text("nvcc {}.{}.{}", __CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__,
                      __CUDACC_VER_BUILD__),
          properties.integrated != 0,
          watchdog != 0 ||
              drives_display(properties.pciDomainID, properties.pciBusID, properties.pciDeviceID),
          bytes_per_second,
          1e3 * attribute(cudaDevAttrClockRate)};
}

}  // namespace

CudaBackend::CudaBackend(int index)
    : StreamBackend(index, select_device(index), pack_chunk), cublas_(stream_) {
  stream_.device = index;
  stream_.shared_bytes = device_.shared_bytes_per_block;
  stream_.streaming_bytes = streaming_bytes(device_);
  stream_.bytes_per_second = device_.bytes_per_second;
  stream_.overlaps = (device_.features & kTma) != 0;  // both came with Hopper
  const size_t counter_bytes = CudaBackend::stream_state_bytes();
  counters_ = allocate(counter_bytes);
  fill(counters_.get(), 0, counter_bytes);
  stream_.counters = reinterpret_cast<uint32_t*>(counters_.get());

  const auto has = [this](Feature feature) { return (device_.features & feature) != 0; };
  const LibraryGemm gemm = [this](const LibraryGemmArgs& args, Workspace workspace) {
    cublas_.gemm(args, workspace);
  };
  const auto add_cublaslt = [&](CublasOperands operands) {
    add({cublaslt_launcher(stream_, operands, gemm)});
  };
  add(portable_launchers(stream_));
  add(tile_launchers(stream_));
  add(sm80_launchers(stream_));
  add_cublaslt(CublasOperands::bf16);
  if (has(kFp8Units)) add_cublaslt(CublasOperands::fp8);
  if (has(kFp8Units)) add_cublaslt(CublasOperands::requantized);
  if (has(kFp4Units)) add_cublaslt(CublasOperands::fp4);
#ifdef NYBBLE_HAS_SM89
  if (has(kFp8Mma)) add(sm89_launchers(stream_));
#endif
#ifdef NYBBLE_HAS_SM90
  if (has(kWgmma)) add(sm90_launchers(stream_));
#endif
#ifdef NYBBLE_HAS_SM120
  if (has(kScaledMma)) add(sm120_launchers(stream_));
#endif
}

void CudaBackend::shrink_context() {
  bind_thread();
  StackReserve::give_up(stream_.device);
}

#ifdef NVTX_VERSION
void CudaBackend::push_range(const char* name) { nvtxRangePushA(name); }
void CudaBackend::pop_range() { nvtxRangePop(); }
#else
void CudaBackend::push_range(const char* /*name*/) {}
void CudaBackend::pop_range() {}
#endif

void CudaBackend::use_stream(std::optional<ForeignStream> stream) {
  stream_.handle = stream ? static_cast<cudaStream_t>(stream->handle) : own_stream_;
  stream_.counters = static_cast<uint32_t*>(stream ? stream->state : counters_.get());
}

size_t CudaBackend::stream_state_bytes() const {
  const size_t exchange_buffer = (device_.features & kWgmma) != 0 ? Stream::kExchangeBytesPerSm : 0;
  return (sizeof(uint32_t) * Stream::kCountersPerSm + exchange_buffer) * device_.num_sms;
}

uint64_t CudaBackend::capture_id(void* handle) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(handle), &status, &id),
        "ask whether a stream is recording");
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

DeviceLimits CudaBackend::measure_limits() {
  DeviceLimits limits = gpu::measure_limits(*this, stream_, cublas_);
#ifdef NYBBLE_HAS_SM120
  if ((device_.features & kScaledMma) != 0) measure_scaled_mma(*this, stream_, limits);
#endif
  return limits;
}

}  // namespace nybble::gpu

// The HIP back end: its device and kernels, and the library's entry point.
#include "kernels/gpu/measure.h"
#include "kernels/gpu/stream_backend.h"
#include "kernels/hip/kernels.h"

namespace nybble::gpu {
namespace {

struct HipRuntime {
  static hipError_t allocate_pinned(void** memory, size_t bytes) {
    return hipHostMalloc(memory, bytes, hipHostMallocDefault);
  }
  static hipError_t free_pinned(void* memory) { return hipHostFree(memory); }
  static hipError_t instantiate(hipGraphExec_t* executable, hipGraph_t graph) {
    return hipGraphInstantiate(executable, graph, nullptr, nullptr, 0);
  }
  // Instantiating has done all that HIP does before a graph's first launch.
  static hipError_t upload(hipGraphExec_t /*executable*/, hipStream_t /*stream*/) {
    return hipSuccess;
  }
};

// Of the memory that each kind of GPU comes with. What HIP's memory clock means depends on the
// kind.
double transfers_per_second(std::string_view target, bool integrated) {
  if (target == "gfx90a") return 3.2e9;
  if (target == "gfx942") return 5.2e9;
  return target == "gfx950" || integrated ? 8e9 : 20e9;
}

DeviceInfo describe_device(int index) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, index), "describe the device");
  const std::string_view target = properties.gcnArchName;  // "gfx90a:sramecc+:xnack-"
  const std::string architecture(target.substr(0, target.find(':')));
  int version = 0;
  check(hipRuntimeGetVersion(&version), "name its version");
  return {DeviceKind::hip,
          properties.name[0] != '\0' ? properties.name : "AMD GPU",
          architecture,
          hip_features(architecture),
          properties.multiProcessorCount,
          properties.sharedMemPerBlock,
          properties.totalGlobalMem,
          format_text("HIP {}.{}", version / 10'000'000, version / 100'000 % 100),
          format_text("clang {}.{}.{}", __clang_major__, __clang_minor__, __clang_patchlevel__),
          properties.integrated != 0,
          drives_display(properties.pciDomainID, properties.pciBusID, properties.pciDeviceID),
          properties.memoryBusWidth / 8.0 *
              transfers_per_second(architecture, properties.integrated != 0),
          1e3 * properties.clockRate};
}

bool has_code_for(const DeviceInfo& device) {
  return std::string_view(" " NYBBLE_HIP_TARGETS " ").find(' ' + device.architecture + ' ') !=
         std::string_view::npos;
}

// HIP's runtime loads a library's code for every GPU that it sees, and if one has none, the first
// launch can crash on any of them. So targets are compared by name, with no kernel as a probe.
DeviceInfo select_device(int index) {
  int count = 0;
  if (const hipError_t status = hipGetDeviceCount(&count); status != hipErrorNoDevice) {
    check(status, "list the devices");
  }
  if (count == 0) fail("HIP finds no AMD GPU; check /dev/dri and HIP_VISIBLE_DEVICES");
  if (index >= count) fail("there is no HIP device {}: this machine has {}", index, count);
  const DeviceInfo device = describe_device(index);
  if (device.features == 0) {
    fail(
        "{} is {}, and Nybble needs CDNA2 or later (gfx90a, gfx942 or gfx950), or RDNA3 or RDNA4 "
        "(gfx11 or gfx120){}",
        device.name, device.architecture,
        count > 1 ? ". Set ROCR_VISIBLE_DEVICES to such a card" : "");
  }
  if (!has_code_for(device)) {
    fail("this build has code for {} and {} is {}; run make on this machine", NYBBLE_HIP_TARGETS,
         device.name, device.architecture);
  }
  for (int other = 0; other < count; ++other) {
    if (const DeviceInfo neighbour = describe_device(other); !has_code_for(neighbour)) {
      fail(
          "HIP needs code for every GPU that it sees, and this build has none for device {}, {} "
          "({}); hide it with ROCR_VISIBLE_DEVICES",
          other, neighbour.name, neighbour.architecture);
    }
  }
  check(hipSetDevice(index), "select the device");
  return device;
}

class HipBackend final : public StreamBackend<HipRuntime> {
 public:
  explicit HipBackend(int index) : StreamBackend(index, select_device(index), amd::pack_chunk) {
    add(amd::hip_launchers(stream_));
  }

  // Only fine-grained memory is coherent while a kernel runs.
  DeviceMemory allocate_for_peers(size_t bytes) override {
    void* memory = nullptr;
    check(hipExtMallocWithFlags(&memory, bytes, hipDeviceMallocFinegrained), "allocate memory");
    return {static_cast<std::byte*>(memory),
            [](std::byte* pointer) { static_cast<void>(hipFree(pointer)); }};
  }

  DeviceLimits measure_limits() override {
    constexpr size_t kPieceBytes = size_t{256} << 20;  // an MI300X's last cache
    const size_t bytes = std::clamp<size_t>(free_bytes() / 2 / kPieceBytes, 1, 16) * kPieceBytes;
    const DeviceMemory memory = allocate(bytes);
    randomize(stream_, memory.get(), bytes, false);
    DeviceLimits limits;
    limits.read_bytes_per_second = measure_reading(*this, stream_, memory.get(), bytes);
    double flops = 0;
    const double seconds =
        seconds_for(*this, 2, [&] { flops = amd::launch_peak_products(stream_, memory.get()); });
    limits.bf16_flops = flops / seconds;
    // By AMD's tables, an FP8 product takes as long as a BF16 one and is twice as deep.
    if ((device_.features & kFp8Units) != 0) limits.fp8_flops = 2 * limits.bf16_flops;
    return limits;
  }
};

}  // namespace
}  // namespace nybble::gpu

extern "C" __attribute__((visibility("default"))) nybble::Backend* nybble_open_backend(
    int device_index, std::string* reason) {
  return nybble::gpu::open_or_explain<nybble::gpu::HipBackend>(device_index, reason);
}

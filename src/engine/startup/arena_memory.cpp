#include "engine/startup/arena_memory.h"

#include <chrono>

#include "base/elapsed.h"
#include "base/log.h"
#include "engine/startup/memory_plan.h"

namespace nybble {
namespace {

constexpr size_t kProbeBytes = size_t{256} << 20;
// 16 lanes of PCIe 5.0 carry no more, and the memory of every GPU from Ampere on is faster.
constexpr double kBusBytesPerSecond = 64e9;

// The desktop may delay any one try.
bool lies_on_device(Backend& backend, std::byte* probe) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    backend.fill(probe, 0, kProbeBytes);
    backend.synchronize();
    const double took = seconds_since(start);
    if (took < kProbeBytes / kBusBytesPerSecond) return true;
  }
  return false;
}

}  // namespace

DeviceMemory allocate_arena(Backend& backend, size_t bytes) {
  DeviceMemory memory = backend.allocate(bytes);
  const DeviceInfo& device = backend.device();
  if (!device.drives_display || device.unified) return memory;
  size_t slow_bytes = 0;
  for (size_t end = bytes; end >= kProbeBytes; end -= kProbeBytes) {
    if (!lies_on_device(backend, memory.get() + end - kProbeBytes)) slow_bytes += kProbeBytes;
  }
  if (slow_bytes > 0) {
    log_warning(
        "about {} of the planned memory is as slow as the host's, so the driver seems to have put "
        "it there; lower --gpu-memory-utilization, or stop other programs that use {}",
        size_text(slow_bytes), device.name);
  }
  return memory;
}

}  // namespace nybble

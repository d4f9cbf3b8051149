#include "kernels/presence.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "base/host.h"

namespace nybble {
namespace {

// Results of cuInit.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

bool hides_all(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && (*value == '\0' || std::string_view(value) == "-1");
}

// The library stays loaded, since it keeps threads.
bool nvidia_driver_has_gpu() {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* init = library != nullptr ? dlsym(library, "cuInit") : nullptr;
  if (init == nullptr) return false;
  const int result = reinterpret_cast<int (*)(unsigned)>(init)(0);
  return result != kStubLibrary && result != kNoDevice;
}

}  // namespace

GpuPresence nvidia_presence() {
  if (hides_all("CUDA_VISIBLE_DEVICES")) return GpuPresence::none;
  if (nvidia_driver_has_gpu()) return GpuPresence::with_driver;
  return visible_gpus().nvidia ? GpuPresence::without_driver : GpuPresence::none;
}

GpuPresence amd_presence() {
  if (hides_all("HIP_VISIBLE_DEVICES") || hides_all("ROCR_VISIBLE_DEVICES") ||
      !visible_gpus().amd) {
    return GpuPresence::none;
  }
  return access("/dev/kfd", F_OK) == 0 ? GpuPresence::with_driver : GpuPresence::without_driver;
}

}  // namespace nybble

#include "kernels/open.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "base/files.h"
#include "base/host.h"
#include "base/log.h"
#include "kernels/cpu/cpu_backend.h"

namespace nybble {
namespace {

constexpr std::string_view kGpuKinds[] = {"cuda", "hip"};

// Found without the help of a back end.
enum class GpuPresence : uint8_t {
  none,            // or the user has hidden them all, as with an empty CUDA_VISIBLE_DEVICES
  without_driver,  // such as in a container that sees the host's GPUs and was not given them
  with_driver,     // which may be too old, or closed to this user
};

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

// The file that holds this code: libnybble.so, or a program that was linked without it.
std::filesystem::path find_own_file() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(kGpuKinds, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool in_library = object != nullptr && *object->l_name != '\0';
  if (!in_library) return "/proc/self/exe";
  std::error_code ignored;
  return std::filesystem::absolute(object->l_name, ignored);
}

// Found as the file loads, since its name may be relative to the working folder of that moment.
const std::filesystem::path kOwnFile = find_own_file();

std::filesystem::path library_path(std::string_view kind) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(kOwnFile, ignored).parent_path() /
         format_text("libnybble_{}.so", kind);
}

bool is_built(std::string_view kind) { return path_exists(library_path(kind)); }

// HIP's runtime reports all of these as "no device". Empty if nothing is amiss.
std::string driver_fault(std::string_view kind) {
  if (kind != "hip" || access("/dev/kfd", R_OK | W_OK) == 0) return "";
  if (errno == ENOENT) return "there is no AMD GPU driver (/dev/kfd does not exist)";
  return "this user may not open the AMD GPU driver, /dev/kfd; join its group, render or video";
}

// The library stays loaded, since GPU runtimes keep threads and exit handlers in it.
std::unique_ptr<Backend> load_backend(std::string_view kind, int index, std::string& reason) {
  const std::filesystem::path path = library_path(kind);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "nybble_open_backend") : nullptr;
  if (entry == nullptr) {
    const char* cause = dlerror();
    reason = format_text("cannot load {}: {}", path.filename().string(),
                         cause != nullptr ? cause : "it has no entry point");
    if (reason.find("libcublasLt") != std::string::npos) {
      reason += "; pip install nvidia-cublas, or add the CUDA toolkit's lib64 to LD_LIBRARY_PATH";
    }
    if (reason.find("libamdhip64") != std::string::npos) {
      reason += "; install ROCm's runtime, or add its folder to LD_LIBRARY_PATH";
    }
    return nullptr;
  }
  return std::unique_ptr<Backend>(reinterpret_cast<OpenBackend*>(entry)(index, &reason));
}

std::unique_ptr<Backend> open_gpu(std::string_view kind, int index, std::string& reason) {
  std::unique_ptr<Backend> backend = load_backend(kind, index, reason);
  if (const std::string fault = driver_fault(kind); !backend && !fault.empty()) reason = fault;
  return backend;
}

// The CPU is some hundred times slower, so it never takes a GPU's place in silence. If the machine
// has a GPU with a driver and the build a back end for it, the user meant to use them.
OpenedBackend open_best(int cpu_threads) {
  std::string note;
  std::string refusal;
  std::vector<std::string> warnings;
  for (const std::string_view kind : kGpuKinds) {
    std::string reason = "this build has no back end for it; build again on this machine";
    if (is_built(kind)) {
      if (auto backend = open_gpu(kind, 0, reason)) return {std::move(backend), ""};
      note += format_text("{}{}: {}", note.empty() ? "" : "; ", kind, reason);
    }
    const GpuPresence presence = kind == "cuda" ? nvidia_presence() : amd_presence();
    if (presence == GpuPresence::none) continue;
    const std::string problem = format_text("this machine has an {} GPU that cannot be used: {}",
                                            kind == "cuda" ? "NVIDIA" : "AMD", reason);
    if (presence == GpuPresence::with_driver && is_built(kind) && refusal.empty())
      refusal = problem;
    warnings.push_back(problem);
  }
  if (!refusal.empty()) fail("{}. To run without it, use --device cpu", refusal);
  for (const std::string& warning : warnings) {
    log_warning("{}. Running on the CPU, which --device cpu does without this warning", warning);
  }
  return {cpu::open(cpu_threads), note.empty() ? "this build has no GPU back end" : note};
}

// The N of "kind" or "kind:N", or a negative number if `device` is neither.
int device_index(std::string_view device, std::string_view kind) {
  if (device == kind) return 0;
  if (!device.starts_with(std::string(kind) + ':')) return -1;
  int index = -1;
  const char* end = device.data() + device.size();
  return std::from_chars(device.data() + kind.size() + 1, end, index).ptr == end ? index : -1;
}

}  // namespace

OpenedBackend open_backend(std::string_view device, int cpu_threads) {
  if (device == "auto") return open_best(cpu_threads);
  if (device == "cpu") return {cpu::open(cpu_threads), ""};
  for (const std::string_view kind : kGpuKinds) {
    const int index = device_index(device, kind);
    if (index < 0) continue;
    if (!is_built(kind)) {
      const std::string fault = driver_fault(kind);
      fail("cannot use device '{}': {}{} does not exist. Build that back end, or use --device cpu",
           device, fault.empty() ? "" : fault + ", and ", library_path(kind).string());
    }
    std::string reason;
    if (auto backend = open_gpu(kind, index, reason)) return {std::move(backend), ""};
    fail("cannot use device '{}': {}. To run without it, use --device cpu", device, reason);
  }
  fail("unknown device '{}': use auto, cpu, cuda[:N] or hip[:N]", device);
}

std::vector<std::filesystem::path> program_files(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return {kOwnFile};
  return {kOwnFile, library_path(kind == DeviceKind::cuda ? "cuda" : "hip")};
}

}  // namespace nybble

#include "device/collective_library.h"

#include <thread>
#include <utility>

#include "base/system_library.h"

namespace nybble {
namespace {

// ncclBfloat16 and ncclSum, in both libraries.
constexpr int kLibraryBf16 = 9;
constexpr int kLibrarySum = 0;

}  // namespace

// Enumerations are ints here, and handles are untyped, so the build needs no header of theirs.
struct CollectiveLibrary::Functions {
  SystemLibrary library;
  int (*get_version)(int*) = library["ncclGetVersion"];
  const char* (*error_string)(int) = library["ncclGetErrorString"];
  int (*init_all)(void**, int, const int*) = library["ncclCommInitAll"];
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, void*) = library["ncclAllReduce"];
  int (*destroy)(void*) = library["ncclCommDestroy"];
  int (*abort)(void*) = library["ncclCommAbort"];
};

CollectiveLibrary::CollectiveLibrary(std::span<Backend* const> ranks)
    : ranks_(ranks.begin(), ranks.end()) {
  const bool is_amd = ranks.front()->device().kind == DeviceKind::hip;
  name_ = is_amd ? "RCCL" : "NCCL";
  const char* file = is_amd ? "librccl.so.1" : "libnccl.so.2";
  const SystemLibrary library{file};
  if (!library.is_installed())
    fail("{} cannot be loaded; install {}, and add its folder to LD_LIBRARY_PATH", file, name_);
  functions_ = std::make_shared<const Functions>(Functions{library});
  int version = 0;
  check(functions_->get_version(&version), "name its version");
  name_ += format_text(" {}.{}.{}", version / 10000, version / 100 % 100, version % 100);

  std::vector<int> devices;
  devices.reserve(ranks.size());
  for (const Backend* rank : ranks) devices.push_back(rank->device_index());
  std::vector<void*> made(ranks.size());
  check(functions_->init_all(made.data(), static_cast<int>(made.size()), devices.data()),
        "connect the GPUs");
  communicators_ = std::move(made);
}

CollectiveLibrary::~CollectiveLibrary() {
  for (void* communicator : communicators_) functions_->destroy(communicator);
}

// A thread has one communicator and makes one call at a time, so the calls need no group.
void CollectiveLibrary::sum(int rank, void* values, size_t count) const {
  Backend& backend = *ranks_[rank];
  check(functions_->all_reduce(values, values, count, kLibraryBf16, kLibrarySum,
                               communicators_[rank], backend.stream_handle()),
        "queue an all-reduce");
  backend.barrier();
}

// An abort may wait for the other ranks' aborts, and for graphs that are never destroyed.
void CollectiveLibrary::abandon() {
  for (void* communicator : std::exchange(communicators_, {}))
    std::thread([functions = functions_, communicator] {
      functions->abort(communicator);
    }).detach();
}

void CollectiveLibrary::check(int result, const char* action) const {
  if (result == 0) return;
  fail("{} cannot {}: {}; NCCL_DEBUG=WARN shows why", name_, action,
       functions_->error_string(result));
}

}  // namespace nybble

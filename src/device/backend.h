// What the engine needs from a device. One thread drives a back end, and its work runs in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/weight.h"
#include "device/device_info.h"
#include "ops/ops.h"

namespace nybble {

using Launcher = std::function<void(const OpArgs&, Workspace)>;

struct NamedLauncher {
  std::string_view name;  // a KernelInfo's
  Launcher launch;
};

// Recorded launches. Replaying repeats them with the same arguments.
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;
  virtual void replay() = 0;
};

// A point in a back end's work. This one is for back ends that finish each call before it returns.
class Event {
 public:
  virtual ~Event() = default;
  // Moves it to the end of the work that has been queued so far.
  virtual void record() {}
  // Returns when the work before it has run.
  virtual void wait() {}
  // Whether it has. This does not wait.
  virtual bool has_passed() { return true; }
};

// A second queue, whose copies run in order and beside a back end's own work. Only events order the
// two. It must not outlive its back end.
class CopyStream {
 public:
  virtual ~CopyStream() = default;
  // As Backend::copy.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // An event of this queue.
  virtual std::unique_ptr<Event> make_event() = 0;
  // Later copies wait for the point that an event of the back end has now. The host does not wait.
  virtual void wait_for(Event& event) = 0;
};

// What a device reaches when it does nothing else.
struct DeviceLimits {
  double read_bytes_per_second = 0;
  double bf16_flops = 0;  // on a CPU, the rate of the multiply-adds that its kernels use
  double fp8_flops = 0;   // 0 without FP8 units
  double fp4_flops = 0;   // 0 without FP4 units
};

// Device memory, aligned to 256 bytes and uninitialized. Only what allocate_mapped returns may
// outlive its back end.
using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

struct RangeCopy {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
};

// A GPU stream that another library owns.
struct ForeignStream {
  void* handle = nullptr;
  // Backend::stream_state_bytes() of device memory that was zeroed before its first use. Work that
  // may run at the same time must not share it.
  void* state = nullptr;
};

// Failures throw Error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& device() const = 0;
  // Call before a thread other than the opening one first uses this back end.
  virtual void bind_thread() {}

  virtual size_t free_bytes() = 0;
  virtual DeviceMemory allocate(size_t bytes) = 0;
  // Pinned host memory, which `copy` can reach and kernels cannot.
  virtual DeviceMemory allocate_on_host(size_t bytes) { return allocate(bytes); }
  // Pinned host memory that kernels can reach too, over the bus. Null if there is no more.
  virtual DeviceMemory allocate_mapped(size_t bytes) { return allocate(bytes); }
  // Queues a copy through pinned memory. The source may be reused as soon as this returns.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // Waits for all earlier work.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  // Queues a copy between ranges that do not overlap, each from `allocate` or `allocate_on_host`.
  // An Event says when the host may read the result.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // The same for many ranges from `allocate`, in any order. They are multiples of 16 bytes, and so
  // aligned.
  virtual void copy_ranges(std::span<const RangeCopy> copies) {
    for (const RangeCopy& each : copies) copy(each.to, each.from, each.bytes);
  }
  virtual void fill(void* device, int byte, size_t bytes) = 0;
  virtual void synchronize() = 0;

  // Frees what the driver keeps for kernels that may run later. Call it last, before a long pause.
  // The device's next back end takes that memory again.
  virtual void shrink_context() {}

  // Whether calls only queue their work, so that the host can run ahead of the device.
  virtual bool is_asynchronous() const { return false; }
  virtual std::unique_ptr<Event> make_event() { return std::make_unique<Event>(); }
  // By default, its copies simply join the back end's own work.
  virtual std::unique_ptr<CopyStream> make_copy_stream();
  // Later work waits for the point that an event of a CopyStream has now. The host does not wait.
  virtual void wait_for(Event& /*event*/) {}
  // With PDL, a kernel reads weights and the description of its batch while earlier kernels still
  // run. No launch after this reads anything until all before it have ended. Copies, fills and a
  // graph's replay are ordered like that anyway. The host does not wait.
  virtual void barrier() {}

  // The kernels that this build can run on this device.
  virtual const std::vector<NamedLauncher>& launchers() const = 0;

  // Writes `weight` to `destination`, which holds packed_bytes(layout, weight.desc), with the help
  // of pack_scratch_bytes(layout) of scratch. The host bytes are free when this returns.
  PackedWeight pack(const HostWeight& weight, Layout layout, void* destination, Workspace scratch);

  // Records the launches that `work` makes, and nothing else, without running them. Returns null,
  // without calling `work`, on a device that has no graphs.
  virtual std::unique_ptr<CapturedGraph> capture(const std::function<void()>& /*work*/) {
    return nullptr;
  }

  // Sends launches to that stream, or with none to the back end's own again. Ordering the two is
  // the caller's task. A device without streams ignores this.
  virtual void use_stream(std::optional<ForeignStream> /*stream*/) {}
  virtual size_t stream_state_bytes() const { return 0; }
  // Identifies the graph that a foreign stream is recording. 0 if it records none.
  virtual uint64_t capture_id(void* /*handle*/) { return 0; }

  // For a model on several GPUs: this one's number, how many the process sees, and its stream.
  virtual int device_index() const { return 0; }
  virtual int device_count() const { return 1; }
  virtual void* stream_handle() const { return nullptr; }
  // Lets kernels write what that GPU has from `allocate_for_peers`. False if the cards cannot.
  virtual bool reach(int other_index) { return other_index == device_index(); }
  // Device memory that a kernel may poll while another GPU writes it.
  virtual DeviceMemory allocate_for_peers(size_t bytes) { return allocate(bytes); }

  // Name the host's calls between them for a profiler. Use a ProfiledRange.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}

  // Takes about a second, and may allocate up to 4 GiB, or what is free, for that time.
  virtual DeviceLimits measure_limits() = 0;

  // Call after a failure. Some, such as an illegal address, are sticky: every later call fails too.
  bool is_lost();

  // Null when this build cannot run that kernel on this device.
  const Launcher* find_launcher(std::string_view name) const;

 private:
  virtual void write_layout(const HostWeight& weight, Layout layout, void* destination,
                            Workspace scratch) = 0;
};

class ProfiledRange {
 public:
  ProfiledRange(Backend& backend, const char* name) : backend_(backend) {
    backend.push_range(name);
  }
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;
  ~ProfiledRange() { backend_.pop_range(); }

 private:
  Backend& backend_;
};

// A GPU back end is a library, libnybble_cuda.so, that exports one function of this type under the
// name nybble_open_backend. It returns null, and says why, when it cannot drive that device.
using OpenBackend = Backend*(int device_index, std::string* reason);

}  // namespace nybble

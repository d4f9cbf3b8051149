// What the CUDA and HIP back ends share: one stream, its memory and its graphs.
//
// The two runtimes differ in a prefix, which the platform's NYBBLE_API(name) adds, and in the four
// functions of a Runtime: allocate_pinned, free_pinned, and a graph's instantiate and upload.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

#include "base/host.h"
#include "device/backend.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu {

template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const {
    static_cast<void>(kDestroy(handle));
  }
};
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

class StreamEvent final : public Event {
 public:
  // `stream` must outlive this.
  explicit StreamEvent(const Stream& stream) : stream_(stream) {
    NYBBLE_API(Event_t) event = nullptr;
    check(NYBBLE_API(EventCreateWithFlags)(&event, NYBBLE_API(EventDisableTiming)),
          "create an event");
    event_.reset(event);
  }

  void record() override {
    check(NYBBLE_API(EventRecord)(event_.get(), stream_.handle), "record an event");
  }
  void wait() override { check(NYBBLE_API(EventSynchronize)(event_.get()), "finish its work"); }
  bool has_passed() override {
    const auto status = NYBBLE_API(EventQuery)(event_.get());
    if (status != NYBBLE_API(ErrorNotReady)) check(status, "finish its work");
    return status == NYBBLE_API(Success);
  }
  // Makes later work of another stream wait for it.
  void hold(const Stream& other) const {
    check(NYBBLE_API(StreamWaitEvent)(other.handle, event_.get(), 0), "order two streams");
  }

 private:
  const Stream& stream_;
  Owned<NYBBLE_API(Event_t), NYBBLE_API(EventDestroy)> event_;
};

using OwnedStream = Owned<NYBBLE_API(Stream_t), NYBBLE_API(StreamDestroy)>;

inline OwnedStream open_stream(Stream& stream) {
  check(NYBBLE_API(StreamCreateWithFlags)(&stream.handle, NYBBLE_API(StreamNonBlocking)),
        "create a stream");
  return OwnedStream(stream.handle);
}

inline void queue_copy(const Stream& stream, void* to, const void* from, size_t bytes) {
  check(NYBBLE_API(MemcpyAsync)(to, from, bytes, NYBBLE_API(MemcpyDefault), stream.handle),
        "copy memory");
}

class SideStream final : public CopyStream {
 public:
  SideStream() : owned_(open_stream(stream_)) {}
  // Its copies may name memory that is about to be freed.
  ~SideStream() override { static_cast<void>(NYBBLE_API(StreamSynchronize)(stream_.handle)); }

  void copy(void* to, const void* from, size_t bytes) override {
    queue_copy(stream_, to, from, bytes);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<StreamEvent>(stream_); }
  void wait_for(Event& event) override { static_cast<StreamEvent&>(event).hold(stream_); }

 private:
  Stream stream_;
  OwnedStream owned_;
};

inline constexpr size_t kStagingBytes = size_t{32} << 20;

// Pinned host memory that copies pass through.
template <class Runtime>
class Staging {
 public:
  explicit Staging(const Stream& stream) : stream_(stream), sent_(stream) {
    void* memory = nullptr;
    check(Runtime::allocate_pinned(&memory, kStagingBytes), "allocate page-locked host memory");
    memory_.reset(memory);
  }

  // Waits until the last copy has left.
  uint8_t* claim() {
    sent_.wait();
    return static_cast<uint8_t*>(memory_.get());
  }

  void send(void* device, size_t bytes) {
    check(NYBBLE_API(MemcpyAsync)(device, memory_.get(), bytes, NYBBLE_API(MemcpyHostToDevice),
                                  stream_.handle),
          "copy to the device");
    sent_.record();
  }

 private:
  const Stream& stream_;
  Owned<void*, Runtime::free_pinned> memory_;
  StreamEvent sent_;
};

template <class Runtime>
class StreamGraph final : public CapturedGraph {
 public:
  StreamGraph(NYBBLE_API(Graph_t) graph, NYBBLE_API(Stream_t) stream) : stream_(stream) {
    NYBBLE_API(GraphExec_t) executable = nullptr;
    check(Runtime::instantiate(&executable, graph), "instantiate a graph");
    executable_.reset(executable);
    check(Runtime::upload(executable, stream), "upload a graph");
  }

  void replay() override {
    check(NYBBLE_API(GraphLaunch)(executable_.get(), stream_), "launch a graph");
  }

 private:
  NYBBLE_API(Stream_t) stream_;
  Owned<NYBBLE_API(GraphExec_t), NYBBLE_API(GraphExecDestroy)> executable_;
};

template <class Runtime>
class StreamBackend : public Backend {
 public:
  const DeviceInfo& device() const override { return device_; }
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  void bind_thread() override { check(NYBBLE_API(SetDevice)(index_), "select the device"); }

  int device_index() const override { return index_; }
  int device_count() const override {
    int count = 0;
    check(NYBBLE_API(GetDeviceCount)(&count), "list the devices");
    return count;
  }
  void* stream_handle() const override { return stream_.handle; }
  bool reach(int other_index) override {
    if (other_index == index_) return true;
    int can = 0;
    check(NYBBLE_API(DeviceCanAccessPeer)(&can, index_, other_index), "ask for its peers");
    if (can == 0) return false;
    const auto status = NYBBLE_API(DeviceEnablePeerAccess)(other_index, 0);
    static_cast<void>(NYBBLE_API(GetLastError)());
    return status == NYBBLE_API(Success) || status == NYBBLE_API(ErrorPeerAccessAlreadyEnabled);
  }

  size_t free_bytes() override {
    // There the driver reports Linux's MemFree, which counts the page cache as used.
    if (device_.unified) return std::min(available_memory(), device_.memory_bytes);
    size_t free = 0;
    size_t total = 0;
    check(NYBBLE_API(MemGetInfo)(&free, &total), "measure its free memory");
    return free;
  }

  DeviceMemory allocate(size_t bytes) override {
    void* memory = nullptr;
    const auto status = NYBBLE_API(Malloc)(&memory, bytes);
    if (status == NYBBLE_API(ErrorMemoryAllocation)) {
      static_cast<void>(NYBBLE_API(GetLastError)());
      fail(
          "{} cannot allocate {} MiB with {} MiB free; lower --gpu-memory-utilization, or stop "
          "other programs that use it",
          device_.name, bytes >> 20, free_bytes() >> 20);
    }
    check(status, "allocate memory");
    return {static_cast<std::byte*>(memory),
            [](std::byte* pointer) { static_cast<void>(NYBBLE_API(Free)(pointer)); }};
  }

  DeviceMemory allocate_mapped(size_t bytes) override {
    void* memory = nullptr;
    if (Runtime::allocate_pinned(&memory, bytes) != NYBBLE_API(Success)) {
      static_cast<void>(NYBBLE_API(GetLastError)());
      return nullptr;
    }
    return {static_cast<std::byte*>(memory),
            [](std::byte* pointer) { static_cast<void>(Runtime::free_pinned(pointer)); }};
  }

  // WSL2 limits page-locked memory. Copies to ordinary memory are only slower.
  DeviceMemory allocate_on_host(size_t bytes) override {
    if (DeviceMemory pinned = allocate_mapped(bytes)) return pinned;
    return {new std::byte[bytes], [](std::byte* pointer) { delete[] pointer; }};
  }

  void upload(void* device, const void* host, size_t bytes) override {
    for (size_t done = 0; done < bytes; done += kStagingBytes) {
      const size_t count = std::min(kStagingBytes, bytes - done);
      Staging<Runtime>& staging = next_staging();
      std::memcpy(staging.claim(), static_cast<const uint8_t*>(host) + done, count);
      staging.send(static_cast<uint8_t*>(device) + done, count);
    }
  }

  void download(void* host, const void* device, size_t bytes) override {
    if (bytes == 0) return synchronize();
    for (size_t done = 0; done < bytes; done += kStagingBytes) {
      const size_t count = std::min(kStagingBytes, bytes - done);
      uint8_t* staged = next_staging().claim();
      check(NYBBLE_API(MemcpyAsync)(staged, static_cast<const uint8_t*>(device) + done, count,
                                    NYBBLE_API(MemcpyDeviceToHost), stream_.handle),
            "copy from the device");
      synchronize();
      std::memcpy(static_cast<uint8_t*>(host) + done, staged, count);
    }
  }

  void copy(void* to, const void* from, size_t bytes) override {
    queue_copy(stream_, to, from, bytes);
  }

  void fill(void* device, int byte, size_t bytes) override {
    check(NYBBLE_API(MemsetAsync)(device, byte, bytes, stream_.handle), "fill memory");
  }

  void synchronize() override {
    check(NYBBLE_API(StreamSynchronize)(stream_.handle), "finish its work");
  }

  bool is_asynchronous() const override { return true; }
  std::unique_ptr<Event> make_event() override { return std::make_unique<StreamEvent>(stream_); }
  std::unique_ptr<CopyStream> make_copy_stream() override { return std::make_unique<SideStream>(); }
  void wait_for(Event& event) override {
    static_cast<StreamEvent&>(event).hold(stream_);
    barrier();
  }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& work) override {
    check(NYBBLE_API(StreamBeginCapture)(stream_.handle, NYBBLE_API(StreamCaptureModeThreadLocal)),
          "start a graph");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    NYBBLE_API(Graph_t) graph = nullptr;
    const auto status = NYBBLE_API(StreamEndCapture)(stream_.handle, &graph);
    const Owned<NYBBLE_API(Graph_t), NYBBLE_API(GraphDestroy)> owner(graph);
    barrier();  // A recorded launch may have used up the last one.
    if (failure) std::rethrow_exception(failure);
    check(status, "finish a graph");
    return std::make_unique<StreamGraph<Runtime>>(graph, stream_.handle);
  }

 protected:
  // The calling thread has selected device `index`.
  StreamBackend(int index, DeviceInfo device, PackChunk* pack)
      : device_(std::move(device)), index_(index), pack_chunk_(pack) {
    owned_stream_ = open_stream(stream_);
    stream_.num_sms = device_.num_sms;
  }

  void add(const std::vector<NamedLauncher>& more) {
    launchers_.insert(launchers_.end(), more.begin(), more.end());
  }

  DeviceInfo device_;
  Stream stream_;

 private:
  void write_layout(const HostWeight& weight, Layout layout, void* destination,
                    Workspace scratch) override {
    for (const WeightChunk& chunk :
         split_into_chunks(weight.desc, layout, std::min(kStagingBytes, scratch.bytes))) {
      Staging<Runtime>& staging = next_staging();
      gather_chunk(weight, chunk, staging.claim());
      staging.send(scratch.data, chunk.bytes());
      pack_chunk_(stream_, weight.desc, chunk, static_cast<const uint8_t*>(scratch.data),
                  destination);
    }
    barrier();
  }

  Staging<Runtime>& next_staging() { return staging_[++staging_turn_ % 2]; }

  int index_;
  PackChunk* pack_chunk_;
  OwnedStream owned_stream_;
  // One fills while the other is copied.
  Staging<Runtime> staging_[2] = {Staging<Runtime>(stream_), Staging<Runtime>(stream_)};
  unsigned staging_turn_ = 0;
  std::vector<NamedLauncher> launchers_;
};

// The body of a library's OpenBackend function.
template <class Concrete>
Backend* open_or_explain(int device_index, std::string* reason) {
  try {
    return new Concrete(device_index);
  } catch (const std::exception& error) {
    *reason = error.what();
    return nullptr;
  }
}

}  // namespace nybble::gpu

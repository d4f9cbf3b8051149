// A device whose memory is the host's and whose kernels run on the emulator.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "base/error.h"
#include "device/backend.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/pack.h"
#include "kernels/gpu/platform.h"

namespace nybble::gpu {

class EmulatorBackend : public Backend {
 public:
  using Launchers = std::vector<NamedLauncher>(const Stream&);

  EmulatorBackend(DeviceInfo device, Launchers* launchers, PackChunk* pack_chunk)
      : device_(std::move(device)),
        counters_(32 * device_.num_sms),
        stream_{device_.num_sms, device_.shared_bytes_per_block, streaming_bytes(device_),
                device_.bytes_per_second, counters_.data()},
        launchers_(launchers(stream_)),
        pack_chunk_(pack_chunk) {
    // Every trial takes 64 MiB of scratch, and fresh pages would cost more than its kernels do.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
  }

  int index = 0;  // Ranks with the same one share a card.

  int device_index() const override { return index; }
  bool reach(int /*other_index*/) override { return true; }
  const DeviceInfo& device() const override { return device_; }
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  size_t free_bytes() override { return device_.memory_bytes; }
  DeviceMemory allocate(size_t bytes) override {
    constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
            [=](std::byte* memory) { operator delete(memory, kAlignment); }};
  }
  void upload(void* device, const void* host, size_t bytes) override {
    std::copy_n(static_cast<const char*>(host), bytes, static_cast<char*>(device));
  }
  void download(void* host, const void* device, size_t bytes) override {
    upload(host, device, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }
  void fill(void* device, int byte, size_t bytes) override { std::memset(device, byte, bytes); }
  void synchronize() override {}
  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& work) override {
    auto graph = std::make_unique<Recording>();
    const std::unique_ptr<Stream, void (*)(Stream*)> ends(
        &stream_, [](Stream* stream) { stream->recording = nullptr; });
    stream_.recording = &graph->launches;
    work();
    return graph;
  }
  DeviceLimits measure_limits() override { fail("an emulator has no speed"); }

 private:
  struct Recording : CapturedGraph {
    std::vector<std::function<void()>> launches;
    void replay() override {
      for (const auto& launch : launches) launch();
    }
  };

  void write_layout(const HostWeight& weight, Layout layout, void* destination,
                    Workspace scratch) override {
    auto* staging = static_cast<uint8_t*>(scratch.data);
    const size_t one_row_of_tiles = size_t{kTileRows} * (2 * weight.desc.size_k + 4);
    for (const WeightChunk& chunk : split_into_chunks(weight.desc, layout, one_row_of_tiles)) {
      gather_chunk(weight, chunk, staging);
      pack_chunk_(stream_, weight.desc, chunk, staging, destination);
    }
  }

  DeviceInfo device_;
  std::vector<uint32_t> counters_;
  Stream stream_;
  std::vector<NamedLauncher> launchers_;
  PackChunk* pack_chunk_;
};

}  // namespace nybble::gpu

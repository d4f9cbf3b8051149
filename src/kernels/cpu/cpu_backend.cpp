#include "kernels/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/host.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/panels.h"

namespace nybble::cpu {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kHugePage = 2 * kMiB;
constexpr int kMaxThreads = 1024;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : threads_(threads),
        device_{.name = processor_name(),
                .architecture = simd_name(),
                .num_sms = threads,
                .memory_bytes = total_memory()} {
    add("embed", embed);
    add("norm", norm);
    add("add_norm", add_norm);
    add("scale", scale);
    add("state_space", state_space);
    add("update_streams", update_streams);
    add("silu", silu_rows);
    add("mix_streams", mix_streams);
    add("gate_streams", gate_streams);
    add("ngram_embed", ngram_embed);
    add("dilated_conv", dilated_conv);
    add("index_cache", index_cache);
    add("select_groups", select_groups);
    add("attend_depth", attend_depth);
    add("gate_messages", gate_messages);
    add("short_conv", short_conv);
    add("convolve_heads", convolve_heads);
    add("relative_attention", relative_attention);
    add("sparse_attention", sparse_attention);
    add("all_reduce", all_reduce);
    add("all_gather", all_gather);
    add("linear_plain", linear_plain);
    add("linear_f32", linear_f32);
    add("linear_int8", linear_int8);
    add("swiglu", swiglu);
    add("rope_cache", rope_cache);
    add("attention", attention);
    add("gated_delta", gated_delta);
    add("sample", sample);
    add("rearrange", rearrange);
    add("route", route);
    add("fetch_experts", fetch_experts);
    add("expert_f32", expert_f32);
    add("combine", combine);
    add("delta_rule_recurrent", delta_rule_recurrent);
    add("solve_tril_plain", solve_tril_plain);
    add("gated_delta_verify", gated_delta_verify);
    add("prepare_step", prepare_step);
    add("accept_drafts", accept_drafts);
    add("advance_drafts", advance_drafts);
    add("draft_input", draft_input);
    add("prepare_block", prepare_block);
    add("round_rows", round_rows);
    add("block_conv", block_conv);
    add("top_tokens", top_tokens);
    add("choose_drafts", choose_drafts);
    add("patchify", patchify);
    add("layer_norm", layer_norm);
    add("norm_heads", norm_heads);
    add("pool_patches", pool_patches);
    add("widen_rows", widen_rows);
    add("gelu", gelu);
    add("patch_attention", patch_attention);
  }

  const DeviceInfo& device() const override { return device_; }
  size_t free_bytes() override { return available_memory(); }

  // Pages become resident as they are first written.
  DeviceMemory allocate(size_t bytes) override {
    void* block = nullptr;
    if (posix_memalign(&block, bytes >= kHugePage ? kHugePage : 256, bytes) != 0) {
      fail("cannot allocate {} MiB of memory; {} MiB are free", bytes / kMiB, free_bytes() / kMiB);
    }
    // Only advice; it may fail. After a fork, every page that a step writes would be copied.
    const size_t advised = bytes / kHugePage * kHugePage;
    madvise(block, advised, MADV_HUGEPAGE);
    madvise(block, advised, MADV_DONTFORK);
    return {static_cast<std::byte*>(block), [advised](std::byte* data) {
              madvise(data, advised, MADV_DOFORK);
              std::free(data);
            }};
  }

  void upload(void* device, const void* host, size_t bytes) override {
    if (bytes > 0) std::memcpy(device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }
  void fill(void* device, int byte, size_t bytes) override {
    if (bytes > 0) std::memset(device, byte, bytes);
  }
  void synchronize() override {}
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }

  DeviceLimits measure_limits() override {
    // Larger than the caches, and written by the threads that will read it.
    const size_t wanted = std::clamp(64 * threads_.count(), 256, 2048);
    const size_t mebibytes = std::clamp<size_t>(free_bytes() / kMiB / 2, 1, wanted);
    const DeviceMemory memory = allocate(mebibytes * kMiB);
    threads_.run(static_cast<int>(mebibytes),
                 [&](int i) { fill(memory.get() + i * kMiB, 1, kMiB); });
    return {read_bytes_per_second(memory.get(), mebibytes * kMiB, threads_), flops(threads_)};
  }

 private:
  template <class Args>
  void add(std::string_view name, void (*kernel)(const Args&, Workspace, Threads&)) {
    launchers_.push_back({name, [this, kernel](const OpArgs& args, Workspace workspace) {
                            kernel(std::get<Args>(args), workspace, threads_);
                          }});
  }

  void write_layout(const HostWeight& weight, Layout layout, void* destination,
                    Workspace /*scratch*/) override {
    if (layout != Layout::cpu_panels) fail("the CPU cannot pack weights in a GPU's layout");
    write_panels(weight, static_cast<uint8_t*>(destination), threads_);
  }

  Threads threads_;
  DeviceInfo device_;
  std::vector<NamedLauncher> launchers_;
};

}  // namespace

std::unique_ptr<Backend> open(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    fail("cannot use {} CPU threads: give 1 to {}, or 0 for every core", threads, kMaxThreads);
  }
  return std::make_unique<CpuBackend>(threads > 0 ? threads : usable_cores());
}

}  // namespace nybble::cpu

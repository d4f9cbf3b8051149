#include "backends/cpu/cpu_backend.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "backends/cpu/panels.h"
#include "core/error.h"
#include "ops/reference.h"

namespace nybble::cpu {
namespace {

// The operations below round their FP64 references.
double value_of(double x) { return x; }
double value_of(reference::Sum x) { return x.value; }

template <class T>
void store(const std::vector<T>& values, size_t cols, Bf16* out, size_t stride) {
  for (size_t i = 0; i < values.size(); ++i) {
    out[i / cols * stride + i % cols] = to_bf16(static_cast<float>(value_of(values[i])));
  }
}

void norm(const NormArgs& a, Workspace, Threads&) { store(reference::norm(a), a.cols, a.out, a.stride); }
void swiglu(const SwigluArgs& a, Workspace, Threads&) { store(reference::swiglu(a), a.cols, a.out, a.stride); }

void rope_cache(const RopeCacheArgs& a, Workspace, Threads&) {
  const AttentionShape& s = a.shape;
  const auto rotated = reference::rope(a);
  for (size_t row = 0; row < static_cast<size_t>(a.rows); ++row) {
    const reference::Sum* x = &rotated[row * s.width()];
    for (int c = 0; c < s.key_column(); ++c) a.qkv[row * a.stride + c] = to_bf16(x[c].value);
    for (int c = 0; c < s.kv_heads * s.head_dim; ++c) {
      const size_t at = reference::cache_index(s, a.cache_slots[row], c / s.head_dim) + c % s.head_dim;
      const float key = x[s.key_column() + c].value;
      const float value = x[s.value_column() + c].value;
      if (s.kv_type == KvType::bf16) {
        static_cast<Bf16*>(a.cache.keys)[at] = to_bf16(key);
        static_cast<Bf16*>(a.cache.values)[at] = to_bf16(value);
      } else {
        static_cast<uint8_t*>(a.cache.keys)[at] = to_e4m3(key / a.cache.key_scale);
        static_cast<uint8_t*>(a.cache.values)[at] = to_e4m3(value / a.cache.value_scale);
      }
    }
  }
}

void attention(const AttentionArgs& a, Workspace, Threads&) {
  store(reference::attention(a), a.shape.query_heads * a.shape.head_dim,
        a.out + size_t{1} * a.batch.first_row * a.out_stride, a.out_stride);
}

void gated_delta(const GatedDeltaArgs& whole, Workspace, Threads&) {
  const DeltaShape& s = whole.shape;
  for (int i = 0; i < whole.batch.count; ++i) {
    const SequenceSpan& span = whole.batch.sequences[i];
    for (int t = 0; t < span.rows; ++t) {
      const SequenceSpan step{span.first_row + t, 1, span.past + t, span.state_slot, 0};
      GatedDeltaArgs a = whole;
      a.batch = {&step, nullptr, 1, step.first_row, 1, 1};
      const auto result = reference::gated_delta(a);
      const size_t row = step.first_row;
      const size_t slot = step.state_slot;
      store(result.out, result.out.size(), a.out + row * a.out_stride, 0);
      for (size_t e = 0; e < result.state.size(); ++e) {
        a.state[slot * s.state_slot_elements() + e] = result.state[e].value;
      }
      std::memcpy(a.conv_state + (slot * kConvWidth + step.past % kConvWidth) * s.channels(),
                  a.qkvz + row * a.stride, s.channels() * sizeof(Bf16));
    }
  }
}

void sample(const SampleArgs& a, Workspace, Threads&) {
  for (int row = 0; row < a.rows; ++row) a.results[row] = reference::sample(a, row);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend() : threads_(1) {
    device_ = {.name = "CPU", .architecture = "scalar"};
    device_.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    add("embed", embed);
    add("norm", norm);
    add("linear_plain", linear_plain);
    add("swiglu", swiglu);
    add("rope_cache", rope_cache);
    add("attention", attention);
    add("gated_delta", gated_delta);
    add("sample", sample);
  }

  const DeviceInfo& device() const override { return device_; }
  size_t free_bytes() override { return device_.memory_bytes / 2; }
  DeviceMemory allocate(size_t bytes) override {
    void* data = std::aligned_alloc(256, round_up(bytes + 1, 256));
    if (data == nullptr) fail("cannot allocate {} bytes", bytes);
    return {static_cast<std::byte*>(data), [](std::byte* block) { std::free(block); }};
  }
  void upload(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void fill(void* to, int byte, size_t bytes) override { std::memset(to, byte, bytes); }
  void synchronize() override {}
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  DeviceLimits measure_limits() override { fail("the CPU back end cannot measure its limits"); }

 private:
  template <class Args>
  void add(std::string_view name, void (*kernel)(const Args&, Workspace, Threads&)) {
    launchers_.push_back({name, [this, kernel](const OpArgs& args, Workspace workspace) {
                            kernel(std::get<Args>(args), workspace, threads_);
                          }});
  }

  void write_layout(const HostWeight& weight, Layout, void* destination, Workspace) override {
    write_panels(weight, static_cast<uint8_t*>(destination), threads_);
  }

  Threads threads_;
  DeviceInfo device_;
  std::vector<NamedLauncher> launchers_;
};

}  // namespace

std::unique_ptr<Backend> open(int /*threads*/) { return std::make_unique<CpuBackend>(); }

}  // namespace nybble::cpu

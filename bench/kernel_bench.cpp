// Times every candidate kernel on the shapes of Qwen3.6-27B, beside the device's measured limits.
//
//   build/kernel_bench [DEVICE] [REGEX]     runs the lines "kernel case" that REGEX finds
//
// A figure is the median of 5 runs of launches in a row, in a graph where the device has them. The
// launches take turns over enough copies of their data that L2 cannot hold it.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <regex>
#include <vector>

#include "backends/open.h"
#include "catalog/catalog.h"
#include "catalog/layouts.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr double kRotatedBytes = 400e6;

struct Case {
  std::string name;
  Problem problem;
  int longest;  // the rows that select a kernel
  LaunchSize size;
  double bytes;
  double flops;
  // Allocates one copy of the data.
  std::function<OpArgs(const KernelInfo&)> make_args;
};

class Bench {
 public:
  Bench(const std::string& device, const std::string& filter)
      : backend_(open_backend(device).backend), limits_(backend_->measure_limits()), filter_(filter) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (size_t i = 0; i < kPoolValues; ++i) {
      const float value = normal(random);
      floats_.push_back(value);
      halves_.push_back(to_bf16(value));
      bytes_.push_back(to_e4m3(value * 64));
      nibbles_.push_back(to_e2m1(value * 2) | to_e2m1(normal(random) * 2) << 4);
    }
    std::printf("%s: reads %.0f GB/s; %.0f TFLOP/s in BF16, %.0f in FP8\n",
                backend_->device().name.c_str(), limits_.read_bytes_per_second / 1e9,
                limits_.bf16_flops / 1e12, limits_.fp8_flops / 1e12);
  }

  void linear(const std::string& name, const WeightDesc& desc, LinearOutput output, int rows) {
    const auto make_args = [=, this](const KernelInfo& kernel) {
      const int stride = round_up(desc.outputs(), kStrideMultiple);
      return LinearArgs{pack(desc, kernel.layout), repeat(halves_, rows * desc.cols), desc.cols,
                        rows, output, allocate<float>(rows * stride), stride};
    };
    run({format_text("{} rows={}", name, rows), {.weight = desc, .output = output}, rows, {rows},
         static_cast<double>(desc.stored_bytes()), 2.0 * rows * desc.rows() * desc.cols, make_args});
  }

  void attention(KvType type, int sequences, int rows, int past) {
    const AttentionShape shape{24, 4, 256, 64, true, type};
    const int pages = ceil_div(past + rows, kPageTokens);
    const int elements = sequences * pages * shape.page_elements();
    const int width = shape.query_heads * shape.head_dim;
    const auto make_args = [=, this](const KernelInfo&) {
      const auto cache = [&]() -> void* {
        if (type == KvType::bf16) return repeat(halves_, elements);
        return repeat(bytes_, elements);
      };
      return AttentionArgs{shape,
                           batch(sequences, rows, past),
                           repeat(halves_, sequences * rows * shape.width()),
                           shape.width(),
                           {cache(), cache(), 1.0F / 64, 1.0F / 64},
                           allocate<Bf16>(sequences * rows * width),
                           width};
    };
    run({format_text("{} {}x{} past={}", type == KvType::bf16 ? "bf16" : "fp8", sequences, rows, past),
         {.op = Op::attention, .attention = shape}, rows, {sequences * rows, sequences, past + rows},
         (type == KvType::bf16 ? 4.0 : 2.0) * elements,
         4.0 * sequences * rows * (past + (rows + 1) / 2.0) * width, make_args});
  }

  void gated_delta(int sequences, int rows) {
    const DeltaShape shape{16, 48};
    const int total = sequences * rows;
    const int width = shape.value_heads * kDeltaHeadDim;
    const auto make_args = [=, this](const KernelInfo&) {
      return GatedDeltaArgs{shape,
                            batch(sequences, rows, 100),
                            repeat(halves_, total * shape.width()),
                            shape.width(),
                            repeat(floats_, total * 2 * shape.value_heads),
                            2 * shape.value_heads,
                            repeat(floats_, shape.conv_slot_elements()),
                            repeat(std::vector{-0.05F}, shape.value_heads),
                            repeat(floats_, shape.value_heads),
                            repeat(floats_, kDeltaHeadDim),
                            1e-6F,
                            repeat(halves_, sequences * shape.conv_slot_elements()),
                            repeat(floats_, sequences * shape.state_slot_elements()),
                            allocate<Bf16>(total * width),
                            width};
    };
    run({format_text("{}x{}", sequences, rows), {.op = Op::gated_delta, .delta = shape}, rows,
         {total, sequences},
         8.0 * sequences * shape.state_slot_elements() + 2.0 * total * (shape.width() + width), 0,
         make_args});
  }

  void sample(const std::string& name, const SampleSettings& settings, int rows) {
    constexpr int kVocab = 248320;
    const auto make_args = [=, this](const KernelInfo&) {
      return SampleArgs{repeat(floats_, rows * kVocab), kVocab, rows, kVocab,
                        repeat(std::vector{settings}, rows), nullptr, allocate<SampleResult>(rows)};
    };
    run({format_text("{} rows={}", name, rows), {.op = Op::sample, .cols = kVocab}, rows, {rows},
         4.0 * rows * kVocab, 0, make_args});
  }

 private:
  static constexpr size_t kPoolValues = 4'000'037;

  template <class T>
  T* allocate(size_t count) {
    memory_.push_back(backend_->allocate(sizeof(T) * std::max<size_t>(count, 1)));
    return reinterpret_cast<T*>(memory_.back().get());
  }

  template <class T>
  T* repeat(const std::vector<T>& pool, size_t count) {
    T* values = allocate<T>(count);
    for (size_t done = 0; done < count; done += pool.size()) {
      backend_->upload(values + done, pool.data(), sizeof(T) * std::min(pool.size(), count - done));
    }
    return values;
  }

  Batch batch(int sequences, int rows, int past) {
    const int pages = ceil_div(past + rows, kPageTokens);
    std::vector<SequenceSpan> spans(sequences);
    for (int i = 0; i < sequences; ++i) spans[i] = {i * rows, rows, past, i, i * pages};
    std::vector<int32_t> table(sequences * pages);
    std::iota(table.begin(), table.end(), 0);
    return {repeat(spans, spans.size()), repeat(table, table.size()), sequences, 0,
            sequences * rows, rows};
  }

  const PackedWeight* pack(const WeightDesc& desc, Layout layout) {
    if (desc != host_.desc) {
      const auto* pool = desc.format.element == Element::e2m1   ? nibbles_.data()
                         : desc.format.element == Element::e4m3 ? bytes_.data()
                                                   : reinterpret_cast<uint8_t*>(halves_.data());
      values_.resize(desc.stored_bytes());
      for (size_t done = 0; done < values_.size(); done += kPoolValues - 1) {
        std::copy_n(pool, std::min(kPoolValues - 1, values_.size() - done), &values_[done]);
      }
      scales_.resize(desc.rows() * scale_bytes_per_row(desc.format, desc.cols));
      for (size_t i = 0; i < scales_.size(); ++i) scales_[i] = 0x68 + mix_bits(0, i) % 16;
      host_ = {desc, {desc.part_rows.size(), {values_.data(), scales_.data(), 1e-4F, 0.02F}}};
    }
    const size_t scratch = pack_scratch_bytes(layout);
    if (!pack_scratch_) pack_scratch_ = backend_->allocate(scratch + 1);
    weights_.push_back(std::make_unique<PackedWeight>(backend_->pack(
        host_, layout, allocate<std::byte>(packed_bytes(layout, desc)), {pack_scratch_.get(), scratch})));
    return weights_.back().get();
  }

  double seconds_for(const std::function<void()>& launches) {
    launches();
    const std::unique_ptr<Graph> graph = backend_->capture(launches);
    std::vector<double> runs;
    for (int run = 0; run < 5; ++run) {
      backend_->synchronize();
      const auto start = std::chrono::steady_clock::now();
      graph ? graph->replay() : launches();
      backend_->synchronize();
      runs.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(runs.begin(), runs.end());
    return runs[runs.size() / 2];
  }

  void run(const Case& work) {
    const DeviceInfo& device = backend_->device();
    const double read_seconds = work.bytes / limits_.read_bytes_per_second;
    const double least = std::max(read_seconds, work.flops / limits_.bf16_flops);
    const int launches = std::clamp(static_cast<int>(4e-3 / least), 4, 200);
    const int wanted = least > 4 * read_seconds ? 1 : static_cast<int>(kRotatedBytes / work.bytes) + 1;
    std::vector<OpArgs> copies;

    for (const KernelInfo& kernel : kernels_for(device.kind)) {
      const std::string label = format_text("{} {}", kernel.name, work.name);
      const Launcher* launcher = backend_->find_launcher(kernel.name);
      // A plain kernel would take minutes over a long prompt.
      const bool hopeless = kernel.matrix_unit == MatrixUnit::none && work.longest > 64;
      if (kernel.op != work.problem.op || launcher == nullptr || hopeless ||
          work.longest < kernel.min_rows || work.longest > kernel.max_rows ||
          refusal(kernel, work.problem, device) || !std::regex_search(label, filter_)) {
        continue;
      }
      while (static_cast<int>(copies.size()) < std::min(wanted, 32)) {
        copies.push_back(work.make_args(kernel));
      }
      const size_t bytes = workspace_bytes(kernel, work.problem, work.size, device);
      const Workspace workspace{allocate<std::byte>(bytes), bytes};
      const double seconds = seconds_for([&] {
        for (int i = 0; i < launches; ++i) (*launcher)(copies[i % copies.size()], workspace);
      }) / launches;
      std::printf("%-48s %9.1f us %4.0f%% of the read limit %5.0f TFLOP/s\n", label.c_str(),
                  seconds * 1e6, 100 * read_seconds / seconds, work.flops / seconds / 1e12);
      std::fflush(stdout);
    }
    memory_.clear();
    weights_.clear();
  }

  std::unique_ptr<Backend> backend_;
  DeviceLimits limits_;
  std::regex filter_;
  std::vector<float> floats_;
  std::vector<Bf16> halves_;
  std::vector<uint8_t> bytes_;
  std::vector<uint8_t> nibbles_;
  std::vector<uint8_t> values_;
  std::vector<uint8_t> scales_;
  HostWeight host_;
  DeviceMemory pack_scratch_;
  std::vector<DeviceMemory> memory_;
  std::vector<std::unique_ptr<PackedWeight>> weights_;
};

void run_all(Bench& bench) {
  struct Layer {
    const char* name;
    WeightDesc desc;
    LinearOutput output;
    int most_rows;
  };
  const Layer layers[] = {
      {"gate_up", {kNvfp4A16Weights, 5120, {17408, 17408}, true}, LinearOutput::bf16, 8192},
      {"down", {kNvfp4A16Weights, 17408, {5120}}, LinearOutput::add_f32, 8192},
      {"head", {kNvfp4A16Weights, 5120, {248320}}, LinearOutput::f32, 32},
      {"qkvz", {kFp8Weights, 5120, {10240, 6144}}, LinearOutput::bf16, 8192},
      {"out", {kFp8Weights, 6144, {5120}}, LinearOutput::add_f32, 8192},
      {"ab", {kBf16Weights, 5120, {48, 48}}, LinearOutput::f32, 8192}};
  for (const Layer& layer : layers) {
    for (const int rows : {1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192}) {
      if (rows <= layer.most_rows) bench.linear(layer.name, layer.desc, layer.output, rows);
    }
  }
  for (const KvType type : {KvType::bf16, KvType::e4m3}) {
    bench.attention(type, 1, 1, 1023);
    bench.attention(type, 1, 1, 32767);
    bench.attention(type, 32, 1, 1023);
    bench.attention(type, 1, 8192, 0);
  }
  bench.gated_delta(1, 1);
  bench.gated_delta(32, 1);
  for (const int rows : {16, 512, 2048, 8192}) bench.gated_delta(1, rows);
  bench.sample("greedy", {}, 1);
  bench.sample("plain", {.temperature = 1}, 1);
  bench.sample("top_k+top_p", {.temperature = 1, .top_p = 0.95F, .top_k = 20}, 1);
  bench.sample("top_p", {.temperature = 1, .top_p = 0.95F}, 1);
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) try {
  nybble::Bench bench(argc > 1 ? argv[1] : "auto", argc > 2 ? argv[2] : "");
  nybble::run_all(bench);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_bench: %s\n", error.what());
  return 1;
}

#include "kernels/timing/workload.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>

#include "kernels/catalog/layouts.h"
#include "ops/ops.h"

namespace nybble {
namespace {

constexpr size_t kRandomValues = 1'000'003;  // A prime keeps out of step with a matrix's rows.
// For each array: twice the largest L2 of any GPU.
constexpr size_t kRotatedBytes = size_t{256} << 20;
constexpr size_t kAlignment = 256;
constexpr float kE4m3Spread = 64;

template <class T>
std::vector<uint8_t> repeated_bytes(const std::vector<T>& values, size_t count) {
  const std::span block(reinterpret_cast<const uint8_t*>(values.data()), sizeof(T) * values.size());
  std::vector<uint8_t> bytes;
  bytes.reserve(count + block.size());
  while (bytes.size() < count) bytes.insert(bytes.end(), block.begin(), block.end());
  return bytes;
}

// From about 2^-7 to 2^-6.
std::vector<uint8_t> wide_scales(const RandomValues& values, const WeightFormat& format,
                                 size_t count) {
  std::vector<uint8_t> bytes = repeated_bytes(values.e2m1_pairs, count);
  const size_t width = scale_bytes_per_row(format, 1);
  for (size_t top = width - 1; top < count; top += width) {
    bytes[top] = format.scale_type == ScaleType::f16 ? 0x20 | (bytes[top] & 3) : 0x3C;
  }
  return bytes;
}

// [tokens, slots]
std::vector<int32_t> even_choices(const RouteShape& shape, int tokens, std::mt19937& random) {
  std::vector<int32_t> order(shape.routed);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int32_t> experts;
  for (int token = 0; token < tokens; ++token) {
    for (int slot = 0; slot < shape.top_k; ++slot) {
      std::swap(order[slot], order[slot + random() % (shape.routed - slot)]);
      experts.push_back(order[slot]);
    }
    if (shape.shared) experts.push_back(shape.routed);
  }
  return experts;
}

int stride_of(int size_k) { return round_up(size_k, kStrideMultiple); }

}  // namespace

RandomValues::RandomValues() {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (size_t i = 0; i < kRandomValues; ++i) {
    const float value = normal(random);
    floats.push_back(value);
    halves.push_back(to_bf16(value));
    e4m3.push_back(to_e4m3(value * kE4m3Spread));
    e2m1_pairs.push_back(to_e2m1(value * 2) | to_e2m1(normal(random) * 2) << 4);
    block_scales.push_back(to_e4m3(kE4m3Spread) + random() % 16);
  }
}

struct Workload::Turn {
  const LaunchShape& shape;
  size_t num_tokens;  // in all
  Batch batch;
  const SampleSettings* settings;
  Routing routing;
  size_t index;
  size_t next_ring = 0;
};

bool Workload::supports(const Problem& problem) {
  return std::visit(
      []<class P>(const P& /*each*/) {
        return requires(Workload & self, const P& each, Turn& turn) { self.args_for(each, turn); };
      },
      problem);
}

Workload::Workload(Backend& backend, const RandomValues& values, Problem problem, Layout layout,
                   const LaunchShape& largest)
    : backend_(backend),
      values_(values),
      problem_(std::move(problem)),
      rotated_bytes_(std::min(kRotatedBytes, backend.free_bytes() / 32)) {
  if (!supports(problem_)) throw std::logic_error("no workload is written for this operation");
  if (!problem_.weight().part_sizes.empty()) pack_weights(layout);
  turns(largest);  // This sizes the rings.
}

std::vector<OpArgs> Workload::turns(const LaunchShape& shape) {
  const size_t num_tokens = shape.size().num_tokens;
  const Batch batch = make_batch(shape);
  const SampleSettings* settings = problem_.is<SampleProblem>()
                                       ? repeat(std::vector(num_tokens, shape.sampling), num_tokens)
                                       : nullptr;
  const std::vector<Routing> routings = make_routings(static_cast<int>(num_tokens));
  std::vector<OpArgs> turns;
  for (size_t index = 0; index < kTurns; ++index) {
    Turn turn{shape, num_tokens, batch, settings, routings[index % routings.size()], index};
    std::visit(
        [&]<class P>(const P& each) {
          if constexpr (requires { this->args_for(each, turn); })
            turns.push_back(args_for(each, turn));
        },
        problem_);
  }
  return turns;
}

size_t Workload::copies_of(size_t bytes) const {
  return std::min<size_t>(rotated_bytes_ / bytes + 1, kTurns);
}

std::byte* Workload::allocate(size_t bytes) {
  return memory_.emplace_back(backend_.allocate(std::max<size_t>(bytes, 1))).get();
}

template <class T>
T* Workload::repeat(const std::vector<T>& values, size_t count) {
  auto* array = reinterpret_cast<T*>(allocate(sizeof(T) * count));
  for (size_t done = 0; done < count; done += values.size()) {
    backend_.upload(array + done, values.data(), sizeof(T) * std::min(values.size(), count - done));
  }
  return array;
}

template <class T>
T* Workload::input(Turn& turn, const std::vector<T>& values, size_t count) {
  const size_t step = round_up(sizeof(T) * count, kAlignment);
  if (turn.next_ring == rings_.size()) {
    const size_t bytes = step * copies_of(step);
    std::byte* data = values.empty()
                          ? allocate(bytes)
                          : reinterpret_cast<std::byte*>(repeat(values, bytes / sizeof(T)));
    if (values.empty()) backend_.fill(data, 0, bytes);
    rings_.push_back({data, bytes});
  }
  const Ring& ring = rings_[turn.next_ring++];
  if (step > ring.bytes) throw std::logic_error("a launch is larger than its workload");
  return reinterpret_cast<T*>(ring.data + turn.index % (ring.bytes / step) * step);
}

Batch Workload::make_batch(const LaunchShape& shape) {
  const auto [num_tokens, sequences, context] = shape.size();
  const int kv_blocks = ceil_div(context, kKvBlockTokens);
  std::vector<SequenceSpan> spans(sequences);
  for (int i = 0; i < sequences; ++i) {
    spans[i] = {i * shape.num_tokens, shape.num_tokens, shape.context_len, i, i * kv_blocks};
  }
  std::vector<int32_t> table(spans.size() * kv_blocks);
  std::iota(table.begin(), table.end(), 0);
  return {repeat(spans, spans.size()),
          repeat(table, table.size()),
          sequences,
          0,
          num_tokens,
          shape.num_tokens};
}

// Few tokens read few experts, so each turn needs its own choice of them.
std::vector<Workload::Routing> Workload::make_routings(int tokens) {
  if (!problem_.is<ExpertLinearProblem>() && !problem_.is<CombineProblem>()) return {{}};
  const RouteShape& shape = problem_.route();
  const size_t count = std::clamp(4 * kTurns / tokens, 1, kTurns);
  // Of each routing, and a multiple of kAlignment bytes in each of the three arrays.
  const size_t step = round_up(size_t{1} * tokens * shape.slots(), kAlignment / sizeof(int32_t));
  std::mt19937 random(tokens);
  reference::Assignments all;
  const auto append = [step](auto& to, auto from) {
    from.resize(step);
    to.insert(to.end(), from.begin(), from.end());
  };
  for (size_t i = 0; i < count; ++i) {
    std::vector<int32_t> experts = even_choices(shape.whole(), tokens, random);
    for (int32_t& expert : experts) expert = shape.held(expert);
    const auto sorted = reference::sort_assignments(shape, experts);
    append(all.inverse_permutation, sorted.inverse_permutation);
    append(all.sorted_token_ids, sorted.sorted_token_ids);
    append(all.expert_tiles, sorted.expert_tiles);
  }
  const Routing first{repeat(all.inverse_permutation, count * step),
                      repeat(all.sorted_token_ids, count * step),
                      repeat(all.expert_tiles, count * step)};
  std::vector<Routing> routings;
  for (size_t at = 0; at < count * step; at += step) {
    routings.push_back(
        {first.inverse_permutation + at, first.sorted_token_ids + at, first.expert_tiles + at});
  }
  return routings;
}

void Workload::pack_weights(Layout layout) {
  const WeightDesc& desc = problem_.weight();
  const size_t rows = *std::max_element(desc.part_sizes.begin(), desc.part_sizes.end());
  const size_t value_bytes = rows * value_bytes_per_row(desc.format, desc.size_k);
  const Element element = desc.format.element;
  const bool four_bits = element == Element::e2m1 || element == Element::u4;
  const std::vector<uint8_t> elements = four_bits ? repeated_bytes(values_.e2m1_pairs, value_bytes)
                                        : element == Element::e4m3
                                            ? repeated_bytes(values_.e4m3, value_bytes)
                                            : repeated_bytes(values_.halves, value_bytes);
  const size_t scale_bytes = rows * scale_bytes_per_row(desc.format, desc.size_k);
  const std::vector<uint8_t> scales = element == Element::e2m1 || scale_bytes == 0
                                          ? repeated_bytes(values_.block_scales, scale_bytes)
                                          : wide_scales(values_, desc.format, scale_bytes);
  std::vector<uint8_t> zeros =
      repeated_bytes(values_.e2m1_pairs, rows * zero_bytes_per_row(desc.format, desc.size_k));
  for (uint8_t& zero : zeros) zero &= 15;
  const WeightPart part{elements.data(),       scales.data(), /*global_scale=*/1e-4F,
                        /*input_scale=*/0.02F, nullptr,       zeros.data()};
  const HostWeight weight{desc, std::vector(desc.experts * desc.part_sizes.size(), part)};

  const Workspace scratch{allocate(pack_scratch_bytes(layout)), pack_scratch_bytes(layout)};
  const size_t step = round_up(packed_bytes(layout, desc), kAlignment);
  const size_t copies = copies_of(step);
  std::byte* data = allocate(copies * step);
  for (size_t copy = 0; copy < copies; ++copy) {
    weights_.push_back(backend_.pack(weight, layout, data + copy * step, scratch));
  }
}

OpArgs Workload::args_for(const LinearProblem& problem, Turn& turn) {
  const int x_stride = stride_of(problem.weight.size_k);
  const int out_stride = stride_of(problem.epilogue.outputs(problem.weight));
  const size_t element_bytes = problem.epilogue.element_bytes();
  return LinearArgs{
      &weights_[turn.index % weights_.size()],
      input(turn, values_.halves, turn.num_tokens * x_stride),
      x_stride,
      static_cast<int>(turn.num_tokens),
      problem.epilogue,
      output<std::byte>(turn, turn.num_tokens * out_stride * element_bytes),
      out_stride,
      problem.epilogue.bias ? input(turn, values_.floats, problem.weight.size_n()) : nullptr};
}

OpArgs Workload::args_for(const AttentionProblem& problem, Turn& turn) {
  const AttentionShape& shape = problem.shape;
  const size_t kv_blocks = ceil_div(turn.shape.size().context, kKvBlockTokens);
  const size_t elements = turn.shape.sequences * kv_blocks * shape.block_elements();
  const auto cache = [&]() -> void* {
    if (shape.kv_format.element == Element::bf16) return input(turn, values_.halves, elements);
    // Any bytes are an NVFP4 cache.
    return input(turn, values_.e4m3, kv_bytes(shape.kv_format.element, elements));
  };
  const int width = shape.query_heads * shape.head_dim;
  return AttentionArgs{shape,
                       turn.batch,
                       input(turn, values_.halves, turn.num_tokens * shape.width()),
                       shape.width(),
                       {cache(), cache(), 1 / kE4m3Spread, 1 / kE4m3Spread},
                       output<Bf16>(turn, turn.num_tokens * width),
                       width,
                       0,
                       shape.sinks ? input(turn, values_.floats, shape.query_heads) : nullptr};
}

OpArgs Workload::args_for(const GatedDeltaProblem& problem, Turn& turn) {
  const DeltaShape& shape = problem.shape;
  const size_t slots = turn.shape.sequences;
  const int ab_stride = stride_of(2 * shape.value_heads);
  const int width = shape.value_heads * kDeltaHeadDim;
  const std::vector<float> decay_rates(shape.value_heads, -0.05F);
  return GatedDeltaArgs{shape,
                        turn.batch,
                        input(turn, values_.halves, turn.num_tokens * shape.width()),
                        shape.width(),
                        input(turn, values_.floats, turn.num_tokens * ab_stride),
                        ab_stride,
                        input(turn, values_.floats, shape.conv_slot_elements()),
                        input(turn, decay_rates, shape.value_heads),
                        input(turn, values_.floats, shape.value_heads),
                        input(turn, values_.floats, kDeltaHeadDim),
                        1e-6F,
                        input(turn, values_.halves, slots * shape.conv_slot_elements()),
                        input(turn, values_.floats, slots * shape.state_slot_elements()),
                        output<DeferredUpdates>(turn, slots * shape.value_heads),
                        output<Bf16>(turn, turn.num_tokens * width),
                        width};
}

OpArgs Workload::args_for(const DeltaRuleProblem& problem, Turn& turn) {
  const DeltaShape& shape = problem.shape;
  const int heads = shape.value_heads;
  const size_t state_elements = size_t{1} * turn.shape.sequences * shape.state_slot_elements();
  const auto vectors = [&](int width) {
    return HeadVectors{input(turn, values_.halves, turn.num_tokens * width), width};
  };
  const auto scalars = [&](float value) {
    return HeadScalars{input(turn, std::vector(size_t{1} << 14, value), turn.num_tokens * heads),
                       heads};
  };
  return DeltaRuleArgs{
      .key_heads = shape.key_heads,
      .value_heads = heads,
      .sequences = {.count = turn.shape.sequences, .num_tokens = static_cast<int>(turn.num_tokens)},
      .q = vectors(shape.key_column()),
      .k = vectors(shape.key_column()),
      .v = vectors(heads * kDeltaHeadDim),
      .g = scalars(-0.05F),
      .beta = scalars(0.5F),
      .scale = 0.1F,
      .normalized = true,
      .initial_state = input(turn, values_.floats, state_elements),
      .final_state = output<float>(turn, state_elements),
      .out = output<Bf16>(turn, turn.num_tokens * heads * kDeltaHeadDim)};
}

OpArgs Workload::args_for(const SolveTrilProblem& problem, Turn& turn) {
  const size_t elements = turn.num_tokens * problem.heads * problem.size;
  const bool f32 = problem.f32;
  return SolveTrilArgs{
      problem.heads,
      problem.size,
      {.count = turn.shape.sequences, .num_tokens = static_cast<int>(turn.num_tokens)},
      input(turn, values_.floats, elements),
      output<std::byte>(turn, elements * (f32 ? sizeof(float) : sizeof(Bf16))),
      f32};
}

OpArgs Workload::args_for(const SampleProblem& problem, Turn& turn) {
  const int stride = stride_of(problem.width);
  return SampleArgs{input(turn, values_.floats, turn.num_tokens * stride),
                    stride,
                    static_cast<int>(turn.num_tokens),
                    problem.width,
                    turn.settings,
                    output<SampleResult>(turn, turn.num_tokens)};
}

OpArgs Workload::args_for(const RouteProblem& problem, Turn& turn) {
  const RouteShape& shape = problem.route;
  const int stride = stride_of(shape.experts());
  const auto tokens = static_cast<int>(turn.num_tokens);
  const size_t assignments = turn.num_tokens * shape.slots();
  return RouteArgs{shape,
                   input(turn, values_.floats, turn.num_tokens * stride),
                   stride,
                   tokens,
                   output<float>(turn, assignments),
                   output<int32_t>(turn, assignments),
                   output<int32_t>(turn, assignments),
                   output<ExpertTile>(turn, shape.max_tiles(tokens)),
                   shape.sigmoid ? input(turn, values_.floats, shape.routed) : nullptr};
}

// As in a model, the weight with an activation gathers its input and the other does not.
OpArgs Workload::args_for(const ExpertLinearProblem& problem, Turn& turn) {
  const WeightDesc& desc = problem.weight;
  const size_t assignments = turn.num_tokens * problem.route.slots();
  const int x_stride = stride_of(desc.size_k);
  const int out_stride = stride_of(Epilogue{.activation = problem.activation}.outputs(desc));
  const bool gathers = problem.activation != Activation::none;
  return ExpertLinearArgs{
      problem.route,
      &weights_[turn.index % weights_.size()],
      turn.routing.expert_tiles,
      gathers ? turn.routing.sorted_token_ids : nullptr,
      input(turn, values_.halves, (gathers ? turn.num_tokens : assignments) * x_stride),
      x_stride,
      static_cast<int>(turn.num_tokens),
      problem.activation,
      output<Bf16>(turn, assignments * out_stride),
      out_stride,
      nullptr,
      problem.bias ? input(turn, values_.floats, size_t{1} * desc.experts * desc.size_n())
                   : nullptr};
}

OpArgs Workload::args_for(const CombineProblem& problem, Turn& turn) {
  const size_t assignments = turn.num_tokens * problem.route.slots();
  const int stride = stride_of(problem.width);
  return CombineArgs{problem.route,
                     input(turn, values_.floats, assignments),
                     turn.routing.inverse_permutation,
                     input(turn, values_.halves, assignments * stride),
                     output<float>(turn, turn.num_tokens * stride),
                     static_cast<int>(turn.num_tokens),
                     problem.width,
                     stride};
}

}  // namespace nybble

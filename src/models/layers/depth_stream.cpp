#include "models/layers/depth_stream.h"

#include "base/error.h"
#include "checkpoint/slicing.h"
#include "graph/binding.h"
#include "models/layers/short_taps.h"

namespace nybble {
namespace {

// A DepthRead, by ids. With `sizes`, it writes one half of a pair, and all first halves come first.
struct PlannedRead {
  std::vector<Value> sources;
  VectorId query;
  std::optional<VectorId> weight;
  Value out;
  int half = 0;
};

void attend_depth(Graph& g, const Module& module, const std::vector<PlannedRead>& reads,
                  float epsilon, std::optional<Value> sizes, std::optional<Value> cleared) {
  const Value first = reads.front().sources.front();
  const bool gathers = is_head(g.stage());
  Node node{.name = (module / "attend_depth").name,
            .module = module.full(),
            .problem = AttendDepthProblem{first.width}};
  for (const PlannedRead& read : reads) {
    node.reads.insert(node.reads.end(), read.sources.begin(), read.sources.end());
    if (read.half == 0) node.writes.push_back(read.out);
  }
  if (sizes) node.writes.push_back(*sizes);
  if (cleared) node.writes.push_back(*cleared);
  const int pairs = static_cast<int>(reads.size()) / 2;
  node.bind = [=](const Binding& at) {
    AttendDepthArgs args{.gather = gathers ? at.step.gather : nullptr,
                         .epsilon = epsilon,
                         .cleared = cleared ? at.value<float>(*cleared) : nullptr,
                         .num_tokens = at.step.num_tokens,
                         .width = first.width,
                         .stride = first.stride(),
                         .out_stride = reads.front().out.stride(),
                         .size_stride = sizes ? sizes->stride() : 0};
    for (const PlannedRead& read : reads) {
      DepthRead& bound = args.reads[args.count];
      bound = {
          .query = at.vector(read.query),
          .weight = at.vector(read.weight),
          .out = at.value<Bf16>(read.out) + read.half * first.width,
          .size = sizes ? at.value<float>(*sizes) + 2 * (args.count % pairs) + read.half : nullptr};
      for (const Value source : read.sources)
        bound.sources[bound.count++] = at.value<float>(source);
      ++args.count;
    }
    return args;
  };
  g.record(std::move(node));
}

}  // namespace

std::vector<Value> DepthStream::sources() const {
  std::vector<Value> all = closed_;
  if (open_) all.push_back(*open_);
  return all;
}

VectorId DepthStream::add_query(const DepthQuery& query) {
  SmallTensor tensor{query.tensor, {width_}, [](float draw) { return draw - 0.5F; }};
  if (query.rows > 1) tensor.shape = {query.rows, width_};
  const Slice row{query.row * width_, width_};
  const auto read = [=](Checkpoint& checkpoint) {
    return slice_values(checkpoint.read_floats(tensor), {&row, 1});
  };
  return g_.add_vector(format_text("{}[{}]", query.tensor, query.row),
                       {static_cast<size_t>(width_), read});
}

std::vector<Value> DepthStream::read(const Module& module, std::span<const DepthInput> inputs,
                                     std::optional<Value> cleared) {
  std::vector<PlannedRead> reads;
  std::vector<Value> outs;
  for (const DepthInput& input : inputs) {
    const Value out =
        outs.emplace_back(g_.add_value(Scalar::bf16, (has_messages() ? 2 : 1) * width_));
    reads.push_back({sources(), add_query(input.query), std::nullopt, out});
    if (!has_messages()) reads.back().weight = norm_weight(g_, input.norm, width_, norm_);
  }
  if (!has_messages()) {
    attend_depth(g_, module, reads, norm_.epsilon, std::nullopt, cleared);
    return outs;
  }
  for (size_t i = 0; i < inputs.size(); ++i)
    reads.push_back({messages_, add_query(inputs[i].message_query), std::nullopt, outs[i], 1});
  const Value sizes = g_.add_value(Scalar::f32, kMaxDepthReads);
  attend_depth(g_, module, reads, norm_.epsilon, sizes, cleared);
  return gate(module, inputs, outs, sizes);
}

std::vector<Value> DepthStream::gate(const Module& module, std::span<const DepthInput> inputs,
                                     const std::vector<Value>& pairs, Value sizes) {
  const LinearSpec down{
      .parts = {{"down_weight", gate_rank_}}, .role = Role::gate, .is_bare = true};
  const LinearSpec up{.parts = {{"forget_weight", width_}, {"gain_weight", width_}},
                      .role = Role::gate,
                      .is_bare = true};
  std::vector<Value> logits;
  std::vector<VectorId> weights;
  std::vector<Value> outs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    logits.push_back(linear(g_, inputs[i].gate, linear(g_, inputs[i].gate, pairs[i], down), up));
    weights.push_back(norm_weight(g_, inputs[i].norm, width_, norm_));
    outs.push_back(g_.add_value(Scalar::bf16, width_));
  }
  std::vector<Value> reads = pairs;
  reads.insert(reads.end(), logits.begin(), logits.end());
  reads.push_back(sizes);
  g_.record({.name = (module / "gate_messages").name,
             .module = module.full(),
             .problem = GateMessagesProblem{width_},
             .reads = reads,
             .writes = outs,
             .bind = [=, epsilon = norm_.epsilon](const Binding& at) {
               GateMessagesArgs args{.count = static_cast<int>(outs.size()),
                                     .epsilon = epsilon,
                                     .num_tokens = at.step.num_tokens,
                                     .width = outs.front().width,
                                     .stride = pairs.front().stride(),
                                     .size_stride = sizes.stride(),
                                     .out_stride = outs.front().stride()};
               for (int i = 0; i < args.count; ++i) {
                 args.gates[i] = {at.value<Bf16>(pairs[i]), at.value<float>(sizes) + 2 * i,
                                  at.value<Bf16>(logits[i]), at.vector(weights[i]),
                                  at.value<Bf16>(outs[i])};
               }
               return args;
             }});
  return outs;
}

void DepthStream::close_block() {
  closed_ = sources();
  open_.reset();
}

void DepthStream::add_convolved(const Module& module, Value branch) {
  const Value x = g_.widen(branch);
  const bool accumulates = open_.has_value();
  const Value out = open_ ? *open_ : open_.emplace(g_.add_value(Scalar::f32, width_));
  const VectorId taps = static_taps(g_, module, width_, {0, width_});
  const CacheId history = add_history(g_, width_ * sizeof(Bf16));
  g_.record({.name = module.name,
             .module = module.full(),
             .problem = ShortConvProblem{width_},
             .reads = accumulates ? std::vector{x, out} : std::vector{x},
             .writes = {out},
             .bind =
                 [=](const Binding& at) {
                   return ShortConvArgs{.batch = at.batch(),
                                        .x = at.value<float>(x),
                                        .taps = at.vector(taps),
                                        .history = at.state<Bf16>(history, 0),
                                        .out = at.value<float>(out),
                                        .accumulates = accumulates,
                                        .width = x.width,
                                        .stride = x.stride()};
                 },
             .domain = Domain::batches,
             .state = history,
             .rewinds = true});
  g_.end_block();
}

void DepthStream::rewind(size_t block) {
  const std::vector<Value> all = sources();
  messages_.assign(all.begin() + static_cast<ptrdiff_t>(block) + 1, all.end());
  open_ = all[block];
  closed_.resize(block);
}

}  // namespace nybble

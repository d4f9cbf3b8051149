#include "models/layers/relative_attention.h"

#include <cmath>
#include <cstring>

#include "graph/binding.h"
#include "models/layers/sharding.h"
#include "models/layers/short_taps.h"

namespace nybble {
namespace {

Value project_queries(Graph& g, const Module& module, Value x, const ConvolvedHeads& all,
                      Slice own) {
  const auto part = [&](const char* name, int each) {
    return LinearSpec::Part{name, all.query_heads * each, {own.times(each)}};
  };
  return linear(g, module, x,
                {{part("wq_du", all.head_dim), part("gate_attn", all.head_dim),
                  part("wr_du", kRelativeRank), part("attn_sink_proj", 1)}});
}

struct ProjectedHeads {
  Value x;
  VectorId taps;
};

ProjectedHeads project_kv(Graph& g, const Module& module, Value x, const char* projection,
                          const std::string& convolution, const ConvolvedHeads& all, Slice own) {
  const Slice channels = own.times(all.head_dim);
  LinearSpec spec{.parts = {{projection, all.channels(), {channels}}}, .is_bare = true};
  if (all.dynamic) {
    spec.parts.push_back(
        {convolution + ".weight_proj", all.kv_heads * kShortTaps, {own.times(kShortTaps)}});
  }
  return {linear(g, module, x, spec), (all.dynamic ? dynamic_taps : static_taps)(
                                          g, module / convolution, all.channels(), channels)};
}

VectorId head_scales(Graph& g, const Module& clip, int heads, int size, Slice own) {
  return g.add_vector(
      {clip.full() + ".scale", {heads, size}, [](float draw) { return 0.5F + draw; }}, nullptr,
      {own.times(size)});
}

// Vectors are only copied, so two BF16 numbers can travel in the bits of a float.
VectorId add_profiles(Graph& g, const Module& module, int extent) {
  const SmallTensor tensor{
      module.full() + ".proj", {kRelativeRank, extent}, [](float draw) { return draw - 0.5F; }};
  const size_t size = size_t{kRelativeRank} * extent / 2;
  const auto read = [=](Checkpoint& checkpoint) {
    const std::vector<float> stored = checkpoint.read_floats(tensor);
    std::vector<Bf16> profiles(stored.size());
    for (size_t i = 0; i < stored.size(); ++i)
      profiles[i] = to_bf16(stored[i % kRelativeRank * extent + i / kRelativeRank]);
    std::vector<float> words(size);
    std::memcpy(words.data(), profiles.data(), size * sizeof(float));
    return words;
  };
  return g.add_vector(tensor.name, {size, read});
}

Value convolve_heads(Graph& g, const Module& module, Value queries, ProjectedHeads keys,
                     ProjectedHeads values, const RelativeAttentionSpec& spec,
                     const HeadShare& own) {
  const ConvolvedHeads& all = spec.heads;
  const ConvolvedHeads shape{own.heads.count, own.key_heads.count, all.head_dim, all.dynamic};
  const VectorId query_scale =
      head_scales(g, module / "q_l2_clip", all.query_heads, all.head_dim, own.heads);
  const VectorId state_scale =
      head_scales(g, module / "rel_l2_clip", all.query_heads, kRelativeRank, own.heads);
  ConvolveHeadsArgs::Numbers numbers = spec.numbers;
  numbers.dynamic_factor = kDynamicConvFactor;
  const size_t ring_bytes = sizeof(Bf16) * kHistoryRows * shape.channels();
  const CacheId history =
      g.add_cache({{.kind = CacheSpec::Kind::recurrent, .bytes = {ring_bytes, ring_bytes}}});
  const Value out = g.add_value(Scalar::bf16, shape.output().width());
  g.record({.name = (module / "convolve_heads").name,
            .module = module.full(),
            .problem = ConvolveHeadsProblem{shape},
            .reads = {queries, keys.x, values.x},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  const auto projected = [&](const ProjectedHeads& heads, int array) {
                    return ConvolveHeadsArgs::Projected{at.value<Bf16>(heads.x),
                                                        at.vector(heads.taps),
                                                        at.state<Bf16>(history, array)};
                  };
                  return ConvolveHeadsArgs{.shape = shape,
                                           .batch = at.batch(),
                                           .queries = at.value<Bf16>(queries),
                                           .query_stride = queries.stride(),
                                           .keys = projected(keys, 0),
                                           .values = projected(values, 1),
                                           .kv_stride = keys.x.stride(),
                                           .query_scale = at.vector(query_scale),
                                           .state_scale = at.vector(state_scale),
                                           .numbers = numbers,
                                           .out = at.value<Bf16>(out),
                                           .out_stride = out.stride()};
                },
            .domain = Domain::batches,
            .state = history,
            .rewinds = true});
  return out;
}

Value attend_with_bias(Graph& g, const Module& module, Value qkv, CacheId cache,
                       const RelativeShape& shape) {
  const VectorId profiles = add_profiles(g, module / "rel_logits_proj", shape.extent);
  const Value heads =
      g.add_value(Scalar::bf16, shape.attention.query_heads * shape.attention.head_dim);
  g.record({.name = (module / "attention").name,
            .module = module.full(),
            .problem = RelativeAttentionProblem{shape},
            .reads = {qkv},
            .writes = {heads},
            .bind =
                [=](const Binding& at) {
                  return RelativeAttentionArgs{
                      .dense = {.shape = shape.attention,
                                .batch = at.batch(cache),
                                .qkv = at.value<Bf16>(qkv),
                                .stride = qkv.stride(),
                                .cache = at.kv_cache(cache),
                                .out = at.value<Bf16>(heads),
                                .out_stride = heads.stride()},
                      .profiles = reinterpret_cast<const Bf16*>(at.vector(profiles)),
                      .extent = shape.extent};
                },
            .domain = Domain::batches});
  return heads;
}

}  // namespace

Value relative_attention(Graph& g, const Module& module, Value for_queries, Value for_keys,
                         Value for_values, const RelativeAttentionSpec& spec) {
  const ConvolvedHeads& all = spec.heads;
  const HeadShare own = share_heads(g, module.full(), all.query_heads, all.kv_heads);
  const Value queries = project_queries(g, module, for_queries, all, own.heads);
  const ProjectedHeads keys =
      project_kv(g, module, for_keys, "wk_dv", "k_sconv", all, own.key_heads);
  const ProjectedHeads values =
      project_kv(g, module, for_values, "wv_dv", "v_sconv", all, own.key_heads);
  const Value qkv = convolve_heads(g, module, queries, keys, values, spec, own);

  const AttentionShape shape{.query_heads = own.heads.count,
                             .kv_heads = own.key_heads.count,
                             .head_dim = all.head_dim,
                             .gated = true,
                             .kv_format = g.kv_format(),
                             .window = spec.window};
  const KvScales scales = kv_scales_within(spec.numbers.head_limit, std::sqrt(all.head_dim));
  const CacheId cache = add_kv_cache(g, module, shape, [scales](Checkpoint&) { return scales; });
  fill_cache(g, module, qkv, {}, {cache, shape});
  return linear(g, module, attend_with_bias(g, module, qkv, cache, {shape, spec.extent}),
                {.parts = {{"wo_ud", for_queries.width}},
                 .inputs = {own.heads.first * all.head_dim, all.query_heads * all.head_dim}});
}

}  // namespace nybble

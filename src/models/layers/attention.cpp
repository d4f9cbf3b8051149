// Grouped-query attention with RoPE.
#include "base/error.h"
#include "checkpoint/slicing.h"
#include "graph/binding.h"
#include "models/layers/layers.h"
#include "models/layers/sharding.h"

namespace nybble {
namespace {

HeadShare own_heads(const Graph& g, const Module& module, const AttentionSpec& spec) {
  return share_heads(g, module.full(), spec.heads, spec.kv_heads);
}

LinearSpec qkv_projections(const AttentionSpec& spec, const HeadShare& own) {
  const int dim = spec.head_dim;
  const int pitch = spec.gated ? 2 * dim : dim;
  const auto of_kv_heads = [&](const char* name) {
    return LinearSpec::Part{name, spec.kv_heads * dim, {own.key_heads.times(dim)}};
  };
  LinearSpec projections{
      .parts = {{"q_proj", spec.heads * pitch, {own.heads.times(pitch)}}, of_kv_heads("k_proj")},
      .bias = spec.qkv_bias};
  if (!spec.keys_as_values) projections.parts.push_back(of_kv_heads("v_proj"));
  if (spec.gate_proj)
    projections.parts.push_back({"gate_proj", spec.heads * dim, {own.heads.times(dim)}});
  return projections;
}

}  // namespace

CacheId add_kv_cache(Graph& g, const Module& module, const AttentionShape& shape,
                     std::function<KvScales(Checkpoint&)> derive_scales) {
  if (shape.kv_format == kNvfp4Kv && !shape.suits_nvfp4()) {
    fail(
        "--kv-cache-dtype nvfp4 needs heads whose size is a multiple of {} up to {}, and {} has "
        "{}; use fp8",
        kNvfp4Group, kMaxNvfp4HeadDim, module.full(), shape.head_dim);
  }
  return g.add_cache(
      {.spec = {.kind = shape.window != 0 ? CacheSpec::Kind::window : CacheSpec::Kind::full,
                .window = shape.window,
                .bytes = {shape.block_bytes(), shape.block_bytes()}},
       .module = module.full(),
       .derive_scales = std::move(derive_scales)});
}

AttentionCache attention_cache(Graph& g, const Module& module, Value x, const AttentionSpec& spec) {
  const AttentionShape shape{.query_heads = spec.heads,
                             .kv_heads = spec.kv_heads,
                             .head_dim = spec.head_dim,
                             .rotary_dim = 2 * static_cast<int>(spec.rope.frequencies.size()),
                             .gated = spec.gated || spec.gate_proj,
                             .kv_format = g.kv_format(),
                             .window = spec.window < spec.rope.max_positions ? spec.window : 0,
                             .causal = spec.causal,
                             .sinks = spec.sinks,
                             .normed_values = spec.normed_values,
                             .keys_as_values = spec.keys_as_values,
                             .gates_last = spec.gate_proj};
  // What is derived from the weights is derived from all heads, once for all ranks.
  const std::vector<Matrix> matrices =
      matrices_of(module, x.width, qkv_projections(spec, {{0, spec.heads}, {0, spec.kv_heads}}));
  const HeadShare own = own_heads(g, module, spec);
  AttentionShape own_shape = shape;
  own_shape.query_heads = own.heads.count;
  own_shape.kv_heads = own.key_heads.count;
  KvSources sources{.input_gain = g.gain(x),
                    .keys = matrices[1],
                    .values = matrices[shape.keys_as_values ? 1 : 2],
                    .rope_magnitude = spec.rope.magnitude,
                    .normed_value_dim = shape.normed_values ? shape.head_dim : 0};
  std::optional<VectorId> query_norm;
  std::optional<VectorId> key_norm;
  if (spec.qk_norm) {
    query_norm = norm_weight(g, module / "q_norm", spec.head_dim, *spec.qk_norm);
    key_norm = norm_weight(g, module / "k_norm", spec.head_dim, *spec.qk_norm);
    sources.key_gain = g.vector(*key_norm);
  }
  std::optional<VectorId> key_balance;
  if (shape.kv_format == kNvfp4Kv) {
    ChannelSources queries{matrices[0]};
    if (query_norm) queries.head_gain = g.vector(*query_norm);
    const Slice channels = own.key_heads.times(spec.head_dim);
    const auto derive = [=](Checkpoint& from) {
      const auto of_all = [&] {
        return derive_key_balance(from, shape, sources.input_gain, queries,
                                  ChannelSources{sources.keys, sources.key_gain});
      };
      return slice_values(from.derived.get(sources.keys.module + " balance", of_all),
                          {&channels, 1});
    };
    key_balance = g.add_vector(Vector{static_cast<size_t>(channels.count), derive});
  }
  const CacheId cache = add_kv_cache(g, module, own_shape, [sources](Checkpoint& from) {
    const std::vector<float> both = from.derived.get(sources.keys.module + " scales", [&] {
      const auto [key, value] = derive_kv_scales(from, sources);
      return std::vector{key, value};
    });
    return KvScales{both[0], both[1]};
  });
  return {cache, own_shape, query_norm, key_norm, key_balance};
}

CachedQkv cache_qkv(Graph& g, const Module& module, Value x, const AttentionSpec& spec,
                    const AttentionCache& cache) {
  const Value qkv = linear(g, module, x, qkv_projections(spec, own_heads(g, module, spec)));
  fill_cache(g, module, qkv, spec, cache);
  return {qkv, cache.id, cache.shape, x.width, spec};
}

void fill_cache(Graph& g, const Module& module, Value qkv, const AttentionSpec& spec,
                const AttentionCache& cache) {
  const AttentionShape shape = cache.shape;
  const VectorId frequencies = g.add_constant(spec.rope.frequencies);
  const float epsilon = spec.qk_norm ? spec.qk_norm->epsilon : 0;
  const float magnitude = spec.rope.magnitude;
  const RotarySections sections = spec.rope.sections.value_or(RotarySections{});
  g.record({.name = (module / "rope_cache").name,
            .module = module.full(),
            .problem = RopeCacheProblem{shape},
            .reads = {qkv},
            .writes = {qkv},
            .bind = [=](const Binding& at) {
              return RopeCacheArgs{.shape = shape,
                                   .qkv = at.value<Bf16>(qkv),
                                   .stride = qkv.stride(),
                                   .num_tokens = at.step.num_tokens,
                                   .positions = at.step.positions,
                                   .slot_mapping = at.slot_mapping(cache.id),
                                   .frequencies = at.vector(frequencies),
                                   .query_norm = at.vector(cache.query_norm),
                                   .key_norm = at.vector(cache.key_norm),
                                   .epsilon = epsilon,
                                   .cache = at.kv_cache(cache.id),
                                   .magnitude = magnitude,
                                   .rotary_positions = at.step.rotary_positions,
                                   .sections = sections,
                                   .key_balance = at.vector(cache.key_balance)};
            }});
}

Value attend(Graph& g, const Module& module, const CachedQkv& cached) {
  const Value heads = g.add_value(Scalar::bf16, cached.shape.query_heads * cached.shape.head_dim);
  const Slice own = own_heads(g, module, cached.spec).heads;
  std::optional<VectorId> sinks;
  if (cached.shape.sinks) {
    sinks = g.add_vector(
        {(module / "sinks").full(), {cached.spec.heads}, [](float draw) { return 4 * draw; }},
        nullptr, {own});
  }
  const auto record = [&](const char* name, const AttentionShape& shape, Domain domain) {
    g.record({.name = (module / name).name,
              .module = module.full(),
              .problem = AttentionProblem{shape},
              .reads = {cached.qkv},
              .writes = {heads},
              .bind =
                  [=](const Binding& at) {
                    return AttentionArgs{.shape = shape,
                                         .batch = at.batch(cached.cache),
                                         .qkv = at.value<Bf16>(cached.qkv),
                                         .stride = cached.qkv.stride(),
                                         .cache = at.kv_cache(cached.cache),
                                         .out = at.value<Bf16>(heads),
                                         .out_stride = heads.stride(),
                                         .scale = cached.spec.scale,
                                         .sinks = at.vector(sinks)};
                  },
              .domain = domain});
  };
  record("attention", cached.shape, is_drafter(g.stage()) ? Domain::decodes : Domain::batches);
  if (cached.spec.whole_images) {  // Their rows are computed again.
    AttentionShape both_ways = cached.shape;
    both_ways.causal = false;
    record("image_attention", both_ways, Domain::images);
  }
  return project_heads(g, module, cached, heads);
}

Value project_heads(Graph& g, const Module& module, const CachedQkv& cached, Value heads) {
  const AttentionSpec& spec = cached.spec;
  const int first = own_heads(g, module, spec).heads.first;
  return linear(g, module, heads,
                {.parts = {{"o_proj", cached.hidden}},
                 .bias = spec.o_bias,
                 .inputs = {first * spec.head_dim, spec.heads * spec.head_dim}});
}

Value attention(Graph& g, const Module& module, Value x, const AttentionSpec& spec) {
  return attend(g, module, cache_qkv(g, module, x, spec, attention_cache(g, module, x, spec)));
}

}  // namespace nybble

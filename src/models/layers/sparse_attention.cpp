#include "models/layers/sparse_attention.h"

#include <stdexcept>

#include "graph/binding.h"

namespace nybble {
namespace {

CacheId cache_index_keys(Graph& g, const Module& module, Value qk,
                         const SparseAttentionSpec& spec) {
  const IndexShape shape = spec.index;
  const RopeSpec& rope = spec.attention.rope;
  const NormSpec norm = spec.attention.qk_norm.value_or(NormSpec{});
  const VectorId query_norm = norm_weight(g, module / "q_layernorm", shape.head_dim, norm);
  const VectorId key_norm = norm_weight(g, module / "k_layernorm", shape.head_dim, norm);
  const VectorId frequencies = g.add_constant(rope.frequencies);
  const float magnitude = rope.magnitude;
  const RotarySections sections = rope.sections.value_or(RotarySections{});
  const CacheId cache = g.add_cache({{.bytes = {sizeof(Bf16) * kKvBlockTokens * shape.head_dim,
                                                sizeof(RotaryPosition) * kGroupsPerBlock}}});
  g.record({.name = (module / "cache").name,
            .module = module.full(),
            .problem = IndexCacheProblem{shape},
            .reads = {qk},
            .writes = {qk},
            .bind = [=](const Binding& at) {
              return IndexCacheArgs{
                  .shape = shape,
                  .qk = at.value<Bf16>(qk),
                  .stride = qk.stride(),
                  .num_tokens = at.step.num_tokens,
                  .positions = at.step.positions,
                  .slot_mapping = at.slot_mapping(cache),
                  .frequencies = at.vector(frequencies),
                  .query_norm = at.vector(query_norm),
                  .key_norm = at.vector(key_norm),
                  .epsilon = norm.epsilon,
                  .cache = {at.state<Bf16>(cache, 0), at.state<RotaryPosition>(cache, 1)},
                  .magnitude = magnitude,
                  .rotary_positions = at.step.rotary_positions,
                  .sections = sections};
            }});
  return cache;
}

// The batches in which some query must choose, or else the others.
std::function<bool(const Batch&)> batches_that_choose(int budget, bool wanted) {
  return [=](const Batch& batch) {
    if (batch.max_context == 0) throw std::logic_error("a batch lacks its max_context");
    return (batch.max_context > longest_dense_context(budget)) == wanted;
  };
}

Value choose_groups(Graph& g, const Module& module, const IndexedQkv& of, Domain domain) {
  const Value groups = g.add_value(Scalar::i32, of.index.budget);
  g.record({.name = (module / "select").name,
            .module = module.full(),
            .problem = SelectGroupsProblem{of.index},
            .reads = {of.index_qk},
            .writes = {groups},
            .bind =
                [=](const Binding& at) {
                  return SelectGroupsArgs{.shape = of.index,
                                          .batch = at.batch(of.index_cache),
                                          .qk = at.value<Bf16>(of.index_qk),
                                          .stride = of.index_qk.stride(),
                                          .keys = at.state<Bf16>(of.index_cache, 0),
                                          .groups = at.value<int32_t>(groups),
                                          .groups_stride = groups.stride()};
                },
            .domain = domain,
            .takes = batches_that_choose(of.index.budget, true)});
  return groups;
}

}  // namespace

// The narrow GEMM goes first, where the wide one may compute it too.
IndexedQkv cache_and_index(Graph& g, const Module& module, Value x,
                           const SparseAttentionSpec& spec) {
  const Module indexer = module / "indexer";
  const Value qk = linear(g, indexer, x,
                          {.parts = {{"index_qk_proj", spec.index.width()}}, .role = Role::router});
  const CachedQkv cached =
      cache_qkv(g, module, x, spec.attention, attention_cache(g, module, x, spec.attention));
  return {cached, qk, cache_index_keys(g, indexer, qk, spec), spec.index};
}

// A batch whose contexts are all short goes to the kernels for dense attention.
Value attend_sparsely(Graph& g, const Module& module, const IndexedQkv& indexed) {
  const CachedQkv& cached = indexed.cached;
  const int budget = indexed.index.budget;
  const Domain domain = is_drafter(g.stage()) ? Domain::decodes : Domain::batches;
  const Value groups = choose_groups(g, module / "indexer", indexed, domain);
  const Value heads = g.add_value(Scalar::bf16, cached.shape.query_heads * cached.shape.head_dim);
  const auto dense = [=](const Binding& at) {
    return AttentionArgs{.shape = cached.shape,
                         .batch = at.batch(cached.cache),
                         .qkv = at.value<Bf16>(cached.qkv),
                         .stride = cached.qkv.stride(),
                         .cache = at.kv_cache(cached.cache),
                         .out = at.value<Bf16>(heads),
                         .out_stride = heads.stride(),
                         .scale = cached.spec.scale};
  };
  g.record({.name = (module / "attention").name,
            .module = module.full(),
            .problem = AttentionProblem{cached.shape},
            .reads = {cached.qkv},
            .writes = {heads},
            .bind = dense,
            .domain = domain,
            .takes = batches_that_choose(budget, false)});
  g.record({.name = (module / "sparse_attention").name,
            .module = module.full(),
            .problem = SparseAttentionProblem{{cached.shape, budget}},
            .reads = {cached.qkv, groups},
            .writes = {heads},
            .bind =
                [=](const Binding& at) {
                  return SparseAttentionArgs{dense(at), at.value<int32_t>(groups), groups.stride(),
                                             budget};
                },
            .domain = domain,
            .takes = batches_that_choose(budget, true)});
  return project_heads(g, module, cached, heads);
}

}  // namespace nybble

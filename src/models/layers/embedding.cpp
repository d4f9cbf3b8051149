// The two ends of a language model, which may share one matrix.
#include "base/error.h"
#include "graph/binding.h"
#include "models/layers/layers.h"
#include "models/layers/sharding.h"

namespace nybble {
namespace {

Matrix embedding_matrix(const Module& model, const EmbeddingSpec& spec) {
  return {.module = (model / spec.table).full(),
          .size_n = spec.vocab,
          .size_k = spec.hidden,
          .role = Role::embedding,
          .large_dummy = spec.feeds_routers};
}

}  // namespace

Value look_up(Graph& g, const std::string& name, const Matrix& table, std::optional<Value> listed,
              int per_token) {
  const WeightDesc desc{g.checkpoint().loaded_format(table), table.loaded_k(), {table.size_n}};
  if (g.checkpoint().read_input_map(table)) {
    fail(
        "{} has reordered or scaled columns, which an embedding cannot have; export it unquantized",
        table.module);
  }
  const Value out = g.add_value(Scalar::f32, table.size_k, per_token);
  const int column = table.columns ? table.columns->first : 0;
  g.record({.name = name,
            .module = table.module,
            .problem = EmbedProblem{desc},
            .reads = listed ? std::vector{*listed} : std::vector<Value>{},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  return EmbedArgs{.table = at.weight(),
                                   .tokens = listed ? at.value<Token>(*listed) : at.step.tokens,
                                   .num_tokens = at.step.num_tokens * per_token,
                                   .residual = at.value<float>(out) + column,
                                   .stride = out.stride()};
                },
            .weight = g.add_weight({desc, {table}})});
  return out;
}

// Ranks share the table by columns, so that each has a part of every token.
Value embed(Graph& g, const Module& model, const EmbeddingSpec& spec) {
  Matrix table = embedding_matrix(model, spec);
  const std::optional<int> unit = gathered_unit(g, spec.hidden);
  const auto can_share = [&] {
    const int group = g.checkpoint().loaded_format(table).group_size;
    return group == 0 || *unit % group == 0;
  };
  if (unit && can_share()) table.columns = g.shard().part_of(spec.hidden, *unit);
  const Value out = look_up(g, "embed_tokens", table);
  if (unit && table.columns) g.gather("embed_tokens", out, *unit);
  return out;
}

Matrix head_matrix(Graph& g, const Module& model, const EmbeddingSpec& spec) {
  Matrix table = embedding_matrix(model, spec);
  if (spec.tied && g.checkpoint().ties("lm_head", table.module)) return table;
  return {.module = "lm_head", .size_n = spec.vocab, .size_k = spec.hidden, .role = Role::head};
}

Value lm_head(Graph& g, const Module& model, Value x, const NormSpec& norm,
              const EmbeddingSpec& spec) {
  g.begin(Stage::head);
  return logits(g, "lm_head", rms_norm(g, model / spec.final_norm, x, norm),
                head_matrix(g, model, spec));
}

}  // namespace nybble

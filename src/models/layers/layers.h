// The layers that families share. Each records its operations in the graph and returns its output.
// Their modules have transformers' names.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "models/layers/specs.h"

namespace nybble {

// `parent` + `name` is a module's name in the checkpoint. `name` alone, which leaves out the
// layer's number, is its name in a plan.
struct Module {
  std::string parent;     // "model.layers.3."
  std::string name;       // "self_attn"
  bool narrowed = false;  // as in Matrix, for all the modules below it
  int number = -1;  // of a block in a list of them, which then follows `list` in the checkpoint
  size_t list = 0;  // the length of that list's name

  std::string full() const {
    if (number < 0) return parent + name;
    return parent + name.substr(0, list) + "." + std::to_string(number) + name.substr(list);
  }
  Module operator/(const std::string& child) const {
    return {parent, name.empty() ? child : name + "." + child, narrowed, number, list};
  }
  // A block of this list. Its name in a plan keeps the list's.
  Module item(int index) const { return {parent, name, narrowed, index, name.size()}; }
  Module layer(int index) const { return {parent + "layers." + std::to_string(index) + ".", ""}; }
};

// The text model, whose modules are embed_tokens, layers and norm.
inline Module text_model(const Graph& g) { return {g.checkpoint().files().prefix, ""}; }

// FP32: the start of the residual stream.
Value embed(Graph& g, const Module& model, const EmbeddingSpec& spec);
// Begins the stage that gives logits: the model's final norm, and lm_head.
Value lm_head(Graph& g, const Module& model, Value x, const NormSpec& norm,
              const EmbeddingSpec& spec);

// BF16, from the residual stream.
Value rms_norm(Graph& g, const Module& module, Value x, const NormSpec& spec);
Value rms_norm(Graph& g, const Module& module, Value x, VectorId weight, float epsilon);

// In place of Graph::add: factor * (residual + the branch's norm), in the residual's memory.
Value add_normed(Graph& g, const Module& module, Value residual, Value branch, const NormSpec& spec,
                 std::optional<VectorId> factor = {});
// The norm of an FP32 value, in FP32. If it `clears` that value, a branch can then be added to it.
Value wide_norm(Graph& g, const Module& module, Value x, const NormSpec& spec, bool clears = false);
// An FP32 value in BF16. The second writes that to `out`, from a column on.
Value rounded(Graph& g, const Module& module, Value x);
Node round_rows(const Module& module, Value x, Value out, int column);
// Of an FP32 value, in place: see ScaleArgs.
Value scaled(Graph& g, const std::string& name, Value x, float factor, float cap = 0);

// These take a norm's output, and give a branch for Graph::add. With several ranks, each records
// its share of the layer. All else is computed whole on every rank.
Value attention(Graph& g, const Module& module, Value x, const AttentionSpec& spec);
Value gated_delta_net(Graph& g, const Module& module, Value x, const GatedDeltaSpec& spec);
Value state_space(Graph& g, const Module& module, Value x, const StateSpaceSpec& spec);
Value mlp(Graph& g, const Module& module, Value x, const MlpSpec& spec);
Value moe(Graph& g, const Module& module, Value x, const MoeSpec& spec);
inline Value feed_forward(Graph& g, const Module& module, Value x, const FeedForwardSpec& spec) {
  if (const auto* experts = std::get_if<MoeSpec>(&spec)) return moe(g, module, x, *experts);
  return mlp(g, module, x, std::get<MlpSpec>(spec));
}

// For a family whose router is not moe's.
struct ExpertsSpec {
  RouteShape route;  // with no shared expert
  MlpSpec mlp;
  // The tensors in which the checkpoint may keep all of them.
  struct Stacks {
    StackLayout layout = StackLayout::consecutive;
    const char* gate_up = "gate_up_proj";
    const char* down = "down_proj";
  };
  Stacks stacks;
  bool bias = false;                          // in tensors beside the stacks
  std::optional<SmallTensor> output_factors;  // one for each expert
  std::optional<SmallTensor> choice_bias;     // these two are RouteArgs::bias and scale
  float scale = 1;
};
// `module` holds the experts, and `logits` are the router's, in FP32. Gives a branch.
Value routed_experts(Graph& g, const Module& module, Value x, Value logits,
                     const ExpertsSpec& spec);

// The parts that those are made of.

VectorId norm_weight(Graph& g, const Module& module, int size, const NormSpec& spec,
                     const std::vector<Slice>& kept = {});

struct LinearSpec {
  struct Part {
    std::string name;  // "q_proj"
    int size_n;
    std::vector<Slice> rows;  // as in Matrix
  };
  std::vector<Part> parts;  // They read one input, and write adjacent columns.
  OutputType dtype = OutputType::bf16;
  bool bias = false;
  Role role = Role::projection;
  std::vector<int64_t> kernel;  // as in Matrix
  // For a rank whose input is only some of the layer's: those from `first` on, of `all`. Its output
  // is then a term of the ranks' sum.
  struct Inputs {
    int first = 0;
    int all = 0;
  };
  Inputs inputs;
  bool is_bare = false;                 // as in Matrix
  bool bias_is_read_elsewhere = false;  // as a router's is, if it only chooses
};
std::vector<Matrix> matrices_of(const Module& owner, int size_k, const LinearSpec& spec);
inline SmallTensor bias_of(const Matrix& matrix) {
  return {matrix.module + ".bias", {matrix.size_n}, [](float draw) { return draw - 0.5F; }};
}
// Neighboring parts of equal format and InputMap run as one GEMM.
Value linear(Graph& g, const Module& owner, Value x, const LinearSpec& spec);
// A gated activation as an operation of its own, into `up`.
void apply_gate(Graph& g, const Module& module, Activation activation, Value gates, Value up);

// The embedding's matrix if they are tied, and otherwise lm_head's.
Matrix head_matrix(Graph& g, const Module& model, const EmbeddingSpec& spec);
// Writes Step::logits, or adds to them.
Value logits(Graph& g, const std::string& name, Value x, const Matrix& head,
             bool accumulate = false);

// Rows of a table, in FP32: `per_token` for each token. They are those that `listed` names, or
// without it Step::tokens.
Value look_up(Graph& g, const std::string& name, const Matrix& table,
              std::optional<Value> listed = {}, int per_token = 1);

// The weights that bound a layer's keys and values.
struct KvSources {
  Vector input_gain;  // the weight of the RMS norm before the projections
  Matrix keys;
  Matrix values;
  std::optional<Vector> key_gain;  // the weight of the keys' own norm
  float rope_magnitude = 1;
  int normed_value_dim = 0;  // the size of a value head, if it has a norm
};
// For an FP8 cache whose checkpoint has no scales. Reads the value projection, and the key
// projection unless keys have a norm.
KvScales derive_kv_scales(Checkpoint& checkpoint, const KvSources& sources);
// The same where no element of a key, or of a value, can exceed these.
KvScales kv_scales_within(double key_bound, double value_bound);

// The weights that tell how large each channel of a layer's queries, or keys, is.
struct ChannelSources {
  Matrix projection;
  std::optional<Vector> head_gain;  // the weight of the heads' own norm
};
// RopeCacheArgs::key_balance. Reads the projections unless the heads have norms.
std::vector<float> derive_key_balance(Checkpoint& checkpoint, const AttentionShape& shape,
                                      const Vector& input_gain, const ChannelSources& queries,
                                      const ChannelSources& keys);

// What a layer keeps of a sequence: keys and values of this rank's heads, or a History.
CacheId add_kv_cache(Graph& g, const Module& module, const AttentionShape& shape,
                     std::function<KvScales(Checkpoint&)> derive_scales);
inline CacheId add_history(Graph& g, size_t row_bytes) {
  return g.add_cache({{.kind = CacheSpec::Kind::recurrent, .bytes = {kHistoryRows * row_bytes}}});
}

// Attention's parts. The first adds a cache for keys and values that are projected from `x`, and
// the second fills it, from that or from another input.
struct AttentionCache {
  CacheId id;
  AttentionShape shape;  // of this rank's heads
  std::optional<VectorId> query_norm;
  std::optional<VectorId> key_norm;
  std::optional<VectorId> key_balance;
};
struct CachedQkv {
  Value qkv;
  CacheId cache;
  AttentionShape shape;
  int hidden;
  AttentionSpec spec;
};
AttentionCache attention_cache(Graph& g, const Module& module, Value x, const AttentionSpec& spec);
CachedQkv cache_qkv(Graph& g, const Module& module, Value x, const AttentionSpec& spec,
                    const AttentionCache& cache);
// The end of that, for rows that are projected already.
void fill_cache(Graph& g, const Module& module, Value qkv, const AttentionSpec& spec,
                const AttentionCache& cache);
Value attend(Graph& g, const Module& module, const CachedQkv& cached);
// The end of that: o_proj, of the outputs of this rank's heads.
Value project_heads(Graph& g, const Module& module, const CachedQkv& cached, Value heads);

}  // namespace nybble

// A model as data: a static list of operations over typed values, and the weights that they read.
// A family records it once, from the checkpoint's headers alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "graph/cache_spec.h"
#include "graph/needs.h"

namespace nybble {

// The parts of a graph that the engine runs separately, in the order that they are recorded.
enum class Stage : uint8_t {
  decoder,            // tokens to hidden states, through the caches
  head,               // the hidden states that Step::gather lists, to logits
  draft_first_input,  // a drafter's input, from the decoder's hidden states
  draft_next_input,   // the same from its own, by Step::gather
  draft_cache,        // as much of its layers as fills their caches
  draft_layer,        // the rest of them
  draft_head,         // logits for the draft vocabulary, and a block's drafts
  draft_full_head,    // logits for the whole vocabulary
  draft_bias,         // adds to one draft's logits what the token before it says
  tower,              // an image's pixels to a hidden state for each patch
  projector,          // those to the embeddings of its tokens
};
inline constexpr int kStageCount = 11;
inline bool is_tower(Stage stage) { return stage >= Stage::tower; }
inline bool is_drafter(Stage stage) { return stage > Stage::head && !is_tower(stage); }
inline bool is_head(Stage stage) {
  return stage == Stage::head || (is_drafter(stage) && stage >= Stage::draft_head);
}

enum class Scalar : uint8_t { bf16, f32, i32 };

// An activation: a row of `width` elements for each token, or for each of its expert assignments.
struct Value {
  int id = -1;
  Scalar type = Scalar::bf16;
  int width = 0;

  int stride() const { return round_up(width, kStrideMultiple); }
  void expect(Scalar wanted) const {
    if (type != wanted) throw std::logic_error("a layer was given a value of the wrong type");
  }
};

enum class WeightId : int {};
enum class VectorId : int {};
enum class CacheId : int {};
enum class ReplayId : int {};

// What a node is launched for.
enum class Domain : uint8_t {
  tokens,      // the step's tokens, or in a head those that need logits
  batches,     // the decodes, and then the prefills
  unverified,  // the same, without the decodes of a step that verifies drafts
  verified,    // those decodes
  decodes,     // of a stage that has no prefills
  images,      // Step::images
};

class Binding;

struct Node {
  std::string name;    // in plans, where layers share it: "mlp.down_proj"
  std::string module;  // which of those layers it is
  Problem problem;
  std::vector<Value> reads;
  std::vector<Value> writes;
  std::function<OpArgs(const Binding&)> bind;
  std::optional<WeightId> weight;
  Domain domain = Domain::tokens;
  std::optional<CacheId> state;  // the recurrent state that it advances
  bool rewinds = false;          // that state is a History, in which a rejected draft does no harm
  std::function<bool(const Batch&)> takes;  // which batches it is launched for; empty for all

  // Set by the graph. A block is the nodes of one branch of the residual stream.
  Stage stage = Stage::decoder;
  int block = 0;
};

struct Weight {
  WeightDesc desc;
  std::vector<Matrix> matrices;  // [expert][part]
};

// FP32 values, such as a norm's weight.
struct Vector {
  size_t size;
  std::function<std::vector<float>(Checkpoint&)> read;
  bool of_tower = false;  // set by the graph
};

struct Cache {
  CacheSpec spec;
  // Of an attention layer, for a scaled format: where the checkpoint may store its scales, and what
  // takes their place. Both are empty for any other layer.
  std::string module;
  std::function<KvScales(Checkpoint&)> derive_scales;
};

class Graph {
 public:
  Graph(Checkpoint& checkpoint, KvFormat kv_format, Shard shard = {})
      : checkpoint_(&checkpoint), kv_format_(kv_format), shard_(shard) {}

  Checkpoint& checkpoint() const { return *checkpoint_; }
  KvFormat kv_format() const { return kv_format_; }
  Stage stage() const { return stage_; }
  // For timing one rank: its terms then count as whole sums, which gives wrong results.
  void leave_out_sums() { sums_ = false; }
  int rank() const { return shard_.rank; }
  // How the layers that are recorded now are shared. Every rank has a whole tower.
  Shard shard() const { return is_tower(stage_) ? Shard{} : shard_; }

  // Recording.
  // In a tower, a token is one of the image's, and each of its patches has a row.
  void begin(Stage stage, int rows_per_token = 1);
  void record(Node node);
  Value add_value(Scalar type, int width, int rows_per_token = 1);
  Value add_logits(int vocab);  // They lie in Step::logits.
  // A weight of the same matrices as an earlier one is that one.
  WeightId add_weight(Weight weight);
  // `transform` is applied to each element. A tensor that was added before is that vector.
  // A rank may keep only some runs of its elements.
  VectorId add_vector(const SmallTensor& tensor, float (*transform)(float) = nullptr,
                      const std::vector<Slice>& kept = {});
  VectorId add_vector(Vector vector);
  // One that was added under that name before is that vector.
  VectorId add_vector(const std::string& name, Vector vector);
  VectorId add_constant(const std::vector<float>& values);
  VectorId add_indices(const std::vector<int32_t>& indices);
  CacheId add_cache(Cache cache);
  // For each token that a step verifies.
  ReplayId add_replay_buffer(size_t bytes_per_token);
  // Binding::mailbox then has at least bytes(the most tokens of a step).
  void need_mailbox(std::function<size_t(int)> bytes) { mailboxes_.push_back(std::move(bytes)); }
  size_t mailbox_bytes(int num_tokens) const;

  // residual + branch. The nodes that write `branch` then accumulate into the residual's memory,
  // so neither may be read again.
  Value add(Value residual, Value branch);
  // The branch in FP32, for an operation that reads it whole. Its GEMMs then write that.
  Value widen(Value branch);
  // Fills an FP32 value with zeros, so that a branch can be added to it.
  void clear(const std::string& name, Value value);
  // After a node that has added a branch to the residual by itself.
  void end_block() { ++block_; }
  // `value`, written into the memory of `target`, which may not be read again.
  Value overwrite(Value target, Value value);

  // For several ranks, in collectives.cpp. With one, these three record nothing.
  // `branch` is this rank's term of a sum. An all_reduce follows when it is added or read.
  Value as_term(Value branch);
  // Such a term in FP32, for nodes that only accumulate.
  Value add_accumulator(const std::string& name, int width);
  // Completes an FP32 value of which each rank has written Shard::part_of(width, unit).
  void gather(const std::string& name, Value value, int unit);

  // A family calls this after each of its layers, with the residual stream, if it has just one.
  void end_layer(Value output) { layer_ends_.push_back({output, nodes_.size(), block_}); }
  int num_layers() const { return static_cast<int>(layer_ends_.size()); }
  Value layer_output(int layer) const { return layer_ends_.at(layer).output; }
  // Puts a node between that layer and the next, where it can read that output.
  void record_after_layer(int layer, Node node);

  // The weight of the RMS norm that gives a value, which bounds what projections can make of it.
  void set_gain(Value normed, VectorId weight) { gains_[normed.id] = weight; }
  const Vector& gain(Value normed) const { return vector(gains_.at(normed.id)); }

  struct Storage {
    size_t bytes_per_token = 0;  // 0 for logits
    int home = 0;                // the value in whose memory it lies; as a rule, itself
    bool stale = false;          // it may not be read
    bool of_tower = false;
    bool is_term = false;  // see as_term
  };
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Storage>& values() const { return values_; }
  const std::vector<Weight>& weights() const { return weights_; }
  const std::vector<Vector>& vectors() const { return vectors_; }
  const std::vector<Cache>& caches() const { return caches_; }
  const std::vector<size_t>& replay_buffers() const { return replay_buffers_; }
  std::vector<Matrix> matrices() const;  // of all the weights
  const Vector& vector(VectorId id) const { return vectors_[static_cast<int>(id)]; }

 private:
  struct LayerEnd {
    Value output;
    size_t next_node;
    int next_block;
  };

  void write_as_f32(Value branch, bool accumulate);
  void sum_terms(Value branch, std::optional<Value> residual);

  Checkpoint* checkpoint_;
  KvFormat kv_format_;
  Shard shard_;
  bool sums_ = true;
  Stage stage_ = Stage::decoder;
  int rows_per_token_ = 1;
  int block_ = 0;
  std::vector<Node> nodes_;
  std::vector<Storage> values_;
  std::vector<Weight> weights_;
  std::vector<Vector> vectors_;
  std::vector<Cache> caches_;
  std::vector<size_t> replay_buffers_;
  std::vector<std::function<size_t(int)>> mailboxes_;
  std::vector<LayerEnd> layer_ends_;
  std::map<int, VectorId> gains_;
  // By the first module, and the rows and columns that are loaded of it.
  std::map<std::tuple<std::string, int, int, int>, WeightId> weight_ids_;
  std::map<std::string, VectorId> vector_ids_;  // by name, or a constant's bytes
};

}  // namespace nybble

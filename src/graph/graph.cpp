#include "graph/graph.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "checkpoint/slicing.h"
#include "graph/binding.h"

namespace nybble {
namespace {

template <class Id, class Item>
Id append(std::vector<Item>& items, Item item) {
  items.push_back(std::move(item));
  return static_cast<Id>(items.size() - 1);
}

bool lists(const std::vector<Value>& values, Value value) {
  return std::ranges::count(values, value.id, &Value::id) != 0;
}

}  // namespace

void Graph::begin(Stage stage, int rows_per_token) {
  if (stage < stage_) throw std::logic_error("stages are recorded out of order");
  stage_ = stage;
  rows_per_token_ = rows_per_token;
  ++block_;
}

void Graph::record(Node node) {
  for (const Value value : node.reads) {
    if (values_.at(value.id).is_term) sum_terms(value, std::nullopt);
    if (values_.at(value.id).stale)
      throw std::logic_error(node.name + " reads a value that is not there");
  }
  // What `combine` writes is good only for Graph::add.
  if (node.problem.is<CombineProblem>()) values_[node.writes.front().id].stale = true;
  node.stage = stage_;
  node.block = block_;
  nodes_.push_back(std::move(node));
}

void Graph::record_after_layer(int layer, Node node) {
  const LayerEnd end = layer_ends_.at(layer);
  node.block = end.next_block;
  nodes_.insert(nodes_.begin() + static_cast<ptrdiff_t>(end.next_node), std::move(node));
  for (size_t later = layer; later < layer_ends_.size(); ++later) ++layer_ends_[later].next_node;
}

Value Graph::add_value(Scalar type, int width, int rows_per_token) {
  const Value value{static_cast<int>(values_.size()), type, width};
  const size_t element_bytes = type == Scalar::bf16 ? sizeof(Bf16) : sizeof(float);
  values_.push_back(
      {.bytes_per_token = element_bytes * value.stride() * rows_per_token * rows_per_token_,
       .home = value.id,
       .of_tower = is_tower(stage_)});
  return value;
}

Value Graph::add_logits(int vocab) { return add_value(Scalar::f32, vocab, 0); }

WeightId Graph::add_weight(Weight weight) {
  const Matrix& first = weight.matrices.front();
  const auto [known, added] =
      weight_ids_.try_emplace({first.module, first.leading_n, first.loaded_n(), first.loaded_k()});
  if (added) known->second = append<WeightId>(weights_, std::move(weight));
  return known->second;
}

VectorId Graph::add_vector(const SmallTensor& tensor, float (*transform)(float),
                           const std::vector<Slice>& kept) {
  const auto read = [=](Checkpoint& checkpoint) {
    std::vector<float> values = checkpoint.read_floats(tensor);
    if (transform != nullptr) std::ranges::transform(values, values.begin(), transform);
    return slice_values(std::move(values), kept);
  };
  size_t size = kept.empty() ? std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1},
                                               std::multiplies<>())
                             : 0;
  for (const Slice& run : kept) size += run.count;
  return add_vector(tensor.name, {size, read});
}

VectorId Graph::add_vector(const std::string& name, Vector vector) {
  const auto [known, added] = vector_ids_.try_emplace(name);
  if (added) known->second = add_vector(std::move(vector));
  return known->second;
}

VectorId Graph::add_constant(const std::vector<float>& values) {
  const std::string bytes(reinterpret_cast<const char*>(values.data()),
                          sizeof(float) * values.size());
  const auto [known, added] = vector_ids_.try_emplace('\0' + bytes);
  if (added) known->second = add_vector({values.size(), [values](Checkpoint&) { return values; }});
  return known->second;
}

// Vectors are only copied, so an index can travel in the bits of a float.
VectorId Graph::add_indices(const std::vector<int32_t>& indices) {
  std::vector<float> words(indices.size());
  std::memcpy(words.data(), indices.data(), indices.size() * sizeof(int32_t));
  return add_constant(words);
}

VectorId Graph::add_vector(Vector vector) {
  vector.of_tower = is_tower(stage_);
  return append<VectorId>(vectors_, std::move(vector));
}

CacheId Graph::add_cache(Cache cache) { return append<CacheId>(caches_, std::move(cache)); }

ReplayId Graph::add_replay_buffer(size_t bytes_per_token) {
  return append<ReplayId>(replay_buffers_, bytes_per_token);
}

size_t Graph::mailbox_bytes(int num_tokens) const {
  size_t most = 0;
  for (const auto& bytes : mailboxes_) most = std::max(most, bytes(num_tokens));
  return most;
}

std::vector<Matrix> Graph::matrices() const {
  std::vector<Matrix> all;
  for (const Weight& weight : weights_)
    all.insert(all.end(), weight.matrices.begin(), weight.matrices.end());
  return all;
}

// The add is fused into the epilogue of each GEMM that writes the branch. `combine` always adds.
Value Graph::add(Value residual, Value branch) {
  if (values_[branch.id].is_term) {
    sum_terms(widen(branch), residual);
    ++block_;
    return residual;
  }
  write_as_f32(branch, /*accumulate=*/true);
  branch.type = Scalar::f32;
  const Value sum = overwrite(residual, branch);
  ++block_;
  return sum;
}

void Graph::clear(const std::string& name, Value value) {
  record({.name = name + ".clear",
          .module = std::to_string(nodes_.size()),
          .problem = ScaleProblem{value.width},
          .writes = {value},
          .bind = [=](const Binding& at) {
            return ScaleArgs{at.value<float>(value), 0,           0,
                             at.step.num_tokens,     value.width, value.stride()};
          }});
}

Value Graph::widen(Value branch) {
  if (branch.type == Scalar::f32) return branch;
  write_as_f32(branch, /*accumulate=*/false);
  values_[branch.id].bytes_per_token *= sizeof(float) / sizeof(Bf16);
  branch.type = Scalar::f32;
  return branch;
}

void Graph::write_as_f32(Value branch, bool accumulate) {
  for (auto node = nodes_.rbegin(); node != nodes_.rend() && node->block == block_; ++node) {
    if (!lists(node->writes, branch) || node->problem.is<CombineProblem>()) continue;
    auto* linear = std::get_if<LinearProblem>(&node->problem);
    if (linear == nullptr || linear->epilogue.activation != Activation::none) {
      throw std::logic_error(node->name + " cannot add to the residual");
    }
    linear->epilogue.dtype = OutputType::f32;
    linear->epilogue.accumulate = accumulate;
  }
}

Value Graph::overwrite(Value target, Value value) {
  if (target.type != value.type || target.width != value.width || values_[target.id].stale) {
    throw std::logic_error("a value cannot take the place of another of a different shape");
  }
  if (values_[target.id].is_term || values_[value.id].is_term)
    throw std::logic_error("a value is overwritten before the ranks have summed it");
  const auto written =
      std::ranges::find_if(nodes_, [&](const Node& node) { return lists(node.writes, value); });
  for (auto node = written; node != nodes_.end(); ++node) {
    if (lists(node->reads, target) || lists(node->reads, value)) {
      throw std::logic_error(node->name + " reads a value that is being overwritten");
    }
  }
  values_[value.id] = values_[target.id];
  values_[target.id].stale = true;
  return value;
}

}  // namespace nybble

#include "models/blueprint.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace nybble {
namespace {

template <class Id, class Item>
Id append(std::vector<Item>& items, Item item) {
  items.push_back(std::move(item));
  return static_cast<Id>(items.size() - 1);
}

}  // namespace

Blueprint::Blueprint(Checkpoint& checkpoint, KvFormat kv_format) : checkpoint_(&checkpoint) {
  needs_.activation_bytes_per_row.resize(kBufferCount);
  needs_.kv_format = kv_format;
  needs_.vocab = config().vocab;
  needs_.max_positions = config().max_positions;
}

OpId Blueprint::add_operation(Operation operation) {
  for (Operation& known : needs_.operations) {
    if (known.name != operation.name || known.problem != operation.problem) continue;
    ++known.count;
    return static_cast<OpId>(&known - needs_.operations.data());
  }
  operation.drafts = in_drafter_;
  return append<OpId>(needs_.operations, std::move(operation));
}

MatrixId Blueprint::add_matrix(MatrixSource source) {
  return append<MatrixId>(matrices_, std::move(source));
}

VectorId Blueprint::add_vector(size_t size, VectorSource source) {
  needs_.vector_bytes.push_back(size * sizeof(float));
  return append<VectorId>(vectors_, std::move(source));
}

// Vectors are only copied, so an index can travel in the bits of a float.
VectorId Blueprint::add_indices(const std::vector<int32_t>& indices) {
  std::vector<float> words(indices.size());
  std::memcpy(words.data(), indices.data(), indices.size() * sizeof(int32_t));
  return add_vector(indices.size(), [words = std::move(words)](Checkpoint&) { return words; });
}

CacheId Blueprint::add_cache(CacheSource source, size_t bytes) {
  needs_.cache_bytes_per_page.insert(needs_.cache_bytes_per_page.end(), {bytes, bytes});
  return append<CacheId>(caches_, std::move(source));
}

StateId Blueprint::add_state(size_t bytes_per_slot) {
  return append<StateId>(needs_.state_bytes_per_slot, bytes_per_slot);
}

LogId Blueprint::add_log(size_t bytes_per_row) {
  return append<LogId>(needs_.log_bytes_per_row, bytes_per_row);
}

int Blueprint::reserve(Buffer buffer, int cols, int rows_per_token) {
  const int stride = round_up(cols, kStrideMultiple);
  const bool wide = buffer == Buffer::residual || buffer == Buffer::gates;
  reserve_bytes(buffer, (wide ? sizeof(float) : sizeof(Bf16)) * stride * rows_per_token);
  return stride;
}

void Blueprint::reserve_bytes(Buffer buffer, size_t bytes_per_token) {
  size_t& bytes = needs_.activation_bytes_per_row[static_cast<int>(buffer)];
  bytes = std::max(bytes, bytes_per_token);
}

}  // namespace nybble

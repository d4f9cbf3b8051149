// Collects what a model's layers need, from the checkpoint's headers and input maps. The layers
// keep the ids that it hands out, and a ResidentModel turns those into device memory and kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "graph/needs.h"

namespace nybble {

enum class OpId : int {};
enum class MatrixId : int {};
enum class VectorId : int {};
enum class CacheId : int {};
enum class StateId : int {};
enum class LogId : int {};

// The activations of a step. All layers share them.
enum class Buffer : uint8_t {
  residual,    // FP32
  normed,      // BF16: the input of a mixer, an MLP or the head
  projected,   // BF16: what their first projection gives
  mixed,       // BF16: what a mixer gives its output projection; the experts' outputs
  gates,       // FP32: the delta rule's a and b; a router's logits
  rearranged,  // BF16: the input of a matrix that has an InputMap
  shares,      // This and the next three are the outputs of `route`.
  places,
  sources,
  runs,
};
inline constexpr int kBufferCount = 10;

struct MatrixSource {
  OpId reader;                       // whose problem describes it
  std::vector<std::string> modules;  // [expert][part]
};

// An attention module, and the norms that bound its keys and values.
struct CacheSource {
  std::string module;
  VectorId input_norm;
  std::optional<VectorId> key_norm;
};

using VectorSource = std::function<std::vector<float>(Checkpoint&)>;

class Blueprint {
 public:
  Blueprint(Checkpoint& checkpoint, KvFormat kv_format);

  Checkpoint& checkpoint() const { return *checkpoint_; }
  const ModelConfig& config() const { return checkpoint_->config(); }

  // Operations with the same name and problem get the same id.
  OpId add_operation(Operation operation);
  Operation& operation(OpId id) { return needs_.operations[static_cast<int>(id)]; }
  MatrixId add_matrix(MatrixSource source);
  VectorId add_vector(size_t size, VectorSource source);
  VectorId add_indices(const std::vector<int32_t>& indices);
  CacheId add_cache(CacheSource source, size_t bytes);
  StateId add_state(size_t bytes_per_slot);
  LogId add_log(size_t bytes_per_row);
  void set_max_drafts(int drafts) { needs_.max_drafts = drafts; }
  // The operations from here on are a drafter's.
  void begin_drafter() { in_drafter_ = true; }
  // Makes room in `buffer` for rows of `cols` elements, and returns their stride.
  int reserve(Buffer buffer, int cols, int rows_per_token = 1);
  void reserve_bytes(Buffer buffer, size_t bytes_per_token);

  std::optional<int> last_norm;

  const ModelNeeds& needs() const { return needs_; }
  const std::vector<MatrixSource>& matrices() const { return matrices_; }
  const std::vector<VectorSource>& vectors() const { return vectors_; }
  const std::vector<CacheSource>& caches() const { return caches_; }

 private:
  Checkpoint* checkpoint_;
  ModelNeeds needs_;
  bool in_drafter_ = false;
  std::vector<MatrixSource> matrices_;
  std::vector<VectorSource> vectors_;
  std::vector<CacheSource> caches_;
};

}  // namespace nybble

// A blueprint made real on a device: packed weights, buffers, and a launcher for each row range.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "models/blueprint.h"
#include "plan/arena.h"
#include "plan/memory.h"
#include "plan/selector.h"

namespace nybble {

class ResidentModel {
 public:
  // Takes the workspace, weights, activations, state and cache from `arena`, and reads the weights
  // into it. `selections` has one entry for each operation of the blueprint.
  ResidentModel(const Blueprint& blueprint, std::span<const Selection> selections,
                const MemoryPlan& plan, Backend& backend, Arena& arena);

  // Launches the kernel that was chosen for that many rows.
  void run(OpId operation, int rows, const OpArgs& args) const;
  const KernelInfo& kernel(OpId operation, int rows) const {
    return *range(operation, rows).kernel;
  }

  // In every layer.
  void copy_page(Backend& backend, int from, int to) const { copy(backend, pages_, from, to); }
  void copy_state(Backend& backend, int from, int to) const { copy(backend, states_, from, to); }

  const PackedWeight* matrix(MatrixId id) const { return &matrices_[static_cast<int>(id)]; }
  const float* vector(VectorId id) const { return vectors_[static_cast<int>(id)]; }
  const int32_t* indices(VectorId id) const { return reinterpret_cast<const int32_t*>(vector(id)); }
  const KvCache& cache(CacheId id) const { return caches_[static_cast<int>(id)]; }
  template <class T>
  T* state(StateId id) const {
    return reinterpret_cast<T*>(states_[static_cast<int>(id)].data);
  }
  template <class T>
  T* log(LogId id) const {
    return static_cast<T*>(logs_[static_cast<int>(id)]);
  }
  template <class T>
  T* buffer(Buffer id) const {
    return static_cast<T*>(buffers_[static_cast<int>(id)]);
  }

  const std::vector<SkippedTensors>& skipped_tensors() const { return skipped_tensors_; }
  // Attention layers whose E4M3 cache uses scales of 1, because the checkpoint gives none.
  int unscaled_caches() const { return unscaled_caches_; }

 private:
  struct RowRange {
    int max_rows;
    const KernelInfo* kernel;
    const Launcher* launcher;
  };

  // An array of pages or of slots.
  struct Pool {
    std::byte* data;
    size_t item_bytes;
  };

  const RowRange& range(OpId operation, int rows) const;
  static void copy(Backend& backend, std::span<const Pool> pools, int from, int to);
  void bind_kernels(std::span<const Selection> selections, const Backend& backend);
  void place_caches(const Blueprint& blueprint, int pages, Arena& arena);
  void load_vectors(const Blueprint& blueprint, Backend& backend, Arena& arena);
  void load_matrices(const Blueprint& blueprint, std::span<const Selection> selections,
                     Backend& backend, Arena& arena);

  Workspace workspace_;
  std::vector<std::vector<RowRange>> kernels_;
  std::vector<PackedWeight> matrices_;
  std::vector<const float*> vectors_;
  std::vector<KvCache> caches_;
  std::vector<Pool> pages_;
  std::vector<Pool> states_;
  std::vector<void*> buffers_;
  std::vector<void*> logs_;
  std::vector<SkippedTensors> skipped_tensors_;
  int unscaled_caches_ = 0;
};

}  // namespace nybble

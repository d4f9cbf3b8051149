// A blueprint made real on a device: packed weights, buffers, and a launcher for each row range.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/backend.h"
#include "graph/arena.h"
#include "graph/limits.h"
#include "graph/selector.h"
#include "models/blueprint.h"

namespace nybble {

class ResidentModel {
 public:
  // Takes the workspace, weights, activations, state and cache from `arena`, and reads the weights
  // into it. `selections` has one entry for each operation of the blueprint.
  ResidentModel(const Blueprint& blueprint, std::span<const Selection> selections,
                const Limits& plan, size_t workspace_bytes, Backend& backend, Arena& arena);

  // Launches the kernel that was chosen for that many rows.
  void run(OpId operation, int rows, const OpArgs& args) const;
  const Fusions& fusions(OpId operation, int rows) const { return range(operation, rows).fusions; }

  // While this is on, `run` waits for each kernel, and throws a KernelFault for one that fails.
  void watch_kernels(bool on) { watching_ = on; }

  // In every layer. The plan's host slots are numbered on from the device's that requests use.
  void copy_page(int from, int to) const;
  void copy_state(int from, int to) const;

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
  // Attention layers whose E4M3 cache has scales from the weights, as the checkpoint gives none.
  int derived_scales() const { return derived_scales_; }

 private:
  struct RowRange {
    int max_tokens;
    const KernelInfo* kernel;
    const Launcher* launcher;
    Fusions fusions;
  };

  // An array of pages or of slots.
  struct Pool {
    std::byte* data;
    size_t item_bytes;

    std::byte* at(int index) const { return data + index * item_bytes; }
  };

  const RowRange& range(OpId operation, int rows) const;
  void bind_kernels(std::span<const Selection> selections);
  void place_states(const ModelNeeds& needs, const Limits& plan, Arena& arena);
  void place_caches(const Blueprint& blueprint, int pages, Arena& arena);
  void load_vectors(const Blueprint& blueprint, Arena& arena);
  void load_matrices(const Blueprint& blueprint, std::span<const Selection> selections,
                     Arena& arena);

  Backend& backend_;
  bool watching_ = false;
  Workspace workspace_;
  std::vector<std::vector<RowRange>> kernels_;
  std::vector<PackedWeight> matrices_;
  std::vector<const float*> vectors_;
  std::vector<KvCache> caches_;
  std::vector<Pool> pages_;
  std::vector<Pool> states_;
  int first_host_slot_;
  DeviceMemory host_memory_;
  std::vector<Pool> host_states_;
  std::vector<void*> buffers_;
  std::vector<void*> logs_;
  std::vector<SkippedTensors> skipped_tensors_;
  int derived_scales_ = 0;
};

}  // namespace nybble

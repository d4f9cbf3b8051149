#include "models/resident.h"

#include <algorithm>
#include <deque>
#include <future>
#include <stdexcept>

#include "base/host.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/catalog/layouts.h"
#include "models/kv_scales.h"

namespace nybble {
namespace {

// Reading may check, quantize or make up a matrix, so several are read while one is packed.
constexpr int kMaxReaders = 8;
constexpr size_t kReadAheadBytes = size_t{1} << 30;

HostWeight read_weight(Checkpoint& checkpoint, const WeightDesc& desc,
                       const std::vector<std::string>& modules) {
  HostWeight weight{desc, std::vector<WeightPart>(modules.size())};
  // Few stacks of experts fit in kReadAheadBytes, so each has several readers of its own.
  const int threads = std::min({desc.experts, usable_cores(), kMaxReaders});
  run_in_parallel(modules.size(), threads, [&](size_t part) {
    const int rows = desc.part_sizes[part % desc.part_sizes.size()];
    weight.parts[part] = checkpoint.read_matrix(modules[part], rows, desc.size_k);
  });
  return weight;
}

}  // namespace

ResidentModel::ResidentModel(const Blueprint& blueprint, std::span<const Selection> selections,
                             const Limits& plan, size_t workspace_bytes, Backend& backend,
                             Arena& arena)
    : backend_(backend),
      workspace_{arena.take(region::kWorkspace, workspace_bytes), workspace_bytes},
      first_host_slot_(plan.max_num_seqs + plan.spare_slots) {
  const ModelNeeds& needs = blueprint.needs();
  bind_kernels(selections);
  for (const size_t bytes : needs.activation_bytes_per_row) {
    buffers_.push_back(arena.take(region::kStepBuffers, bytes * plan.max_num_batched_tokens));
  }
  place_states(needs, plan, arena);
  for (const size_t bytes : needs.log_bytes_per_row) {
    logs_.push_back(arena.take(region::kStepBuffers, bytes * 2 * plan.verified_rows));
  }
  place_caches(blueprint, plan.allocated_kv_blocks(), arena);
  load_vectors(blueprint, arena);
  // The matrices have been described, so a stray tensor is reported before the long read.
  skipped_tensors_ = blueprint.checkpoint().account_for_tensors();
  load_matrices(blueprint, selections, arena);
  backend.synchronize();
}

void ResidentModel::run(OpId operation, int rows, const OpArgs& args) const {
  const RowRange& chosen = range(operation, rows);
  if (!watching_) return (*chosen.launcher)(args, workspace_);
  try {
    (*chosen.launcher)(args, workspace_);
    backend_.synchronize();
  } catch (const Error& error) {
    throw KernelFault(*chosen.kernel, error);
  }
}

const ResidentModel::RowRange& ResidentModel::range(OpId operation, int rows) const {
  const RowRange* found = kernels_[static_cast<int>(operation)].data();
  while (rows > found->max_tokens) ++found;  // The last range has no end.
  return *found;
}

void ResidentModel::copy_page(int from, int to) const {
  for (const Pool& pool : pages_) backend_.copy(pool.at(to), pool.at(from), pool.item_bytes);
}

void ResidentModel::copy_state(int from, int to) const {
  for (size_t index = 0; index < states_.size(); ++index) {
    const auto at = [&](int slot) {
      return slot < first_host_slot_ ? states_[index].at(slot)
                                     : host_states_[index].at(slot - first_host_slot_);
    };
    backend_.copy(at(to), at(from), states_[index].item_bytes);
  }
}

void ResidentModel::bind_kernels(std::span<const Selection> selections) {
  for (const Selection& selection : selections) {
    if (selection.choices.empty()) throw std::logic_error("an operation has no kernel");
    std::vector<RowRange>& ranges = kernels_.emplace_back();
    for (const KernelChoice& choice : selection.choices) {
      const Launcher* launcher = backend_.find_launcher(choice.kernel->name);
      if (launcher == nullptr) throw std::logic_error("a chosen kernel has no launcher");
      ranges.push_back({choice.max_tokens, choice.kernel, launcher, choice.fusions});
    }
  }
}

void ResidentModel::place_states(const ModelNeeds& needs, const Limits& plan, Arena& arena) {
  for (const size_t bytes : needs.state_bytes_per_slot) {
    states_.push_back({arena.take(region::kState, bytes * plan.allocated_slots), bytes});
  }
  if (plan.host_slots == 0) return;
  Arena counter;
  for (const size_t bytes : needs.state_bytes_per_slot)
    counter.take(region::kState, bytes * plan.host_slots);
  host_memory_ = backend_.allocate_on_host(counter.taken().state);
  Arena host(host_memory_.get(), counter.taken().state);
  for (const size_t bytes : needs.state_bytes_per_slot) {
    host_states_.push_back({host.take(region::kState, bytes * plan.host_slots), bytes});
  }
}

void ResidentModel::place_caches(const Blueprint& blueprint, int pages, Arena& arena) {
  const ModelNeeds& needs = blueprint.needs();
  for (const size_t bytes : needs.cache_bytes_per_page) {
    pages_.push_back({arena.take(region::kCache, bytes * pages), bytes});
  }
  auto pool = pages_.begin();
  std::vector<CacheSource> unscaled;
  std::vector<std::optional<KvScales>> stored;
  for (const CacheSource& source : blueprint.caches()) {
    KvCache& cache = caches_.emplace_back();
    cache.keys = pool++->data;
    cache.values = pool++->data;
    if (!stored.emplace_back(blueprint.checkpoint().read_kv_scales(source.module))) {
      unscaled.push_back(source);
    }
  }
  if (!needs.kv_format.is_scaled()) return;
  const std::vector<KvScales> derived = derive_kv_scales(blueprint, unscaled);
  for (size_t index = 0; index < caches_.size(); ++index) {
    const KvScales scales = stored[index] ? *stored[index] : derived[derived_scales_++];
    caches_[index].key_scale = scales.key;
    caches_[index].value_scale = scales.value;
  }
}

void ResidentModel::load_vectors(const Blueprint& blueprint, Arena& arena) {
  auto bytes = blueprint.needs().vector_bytes.begin();
  for (const VectorSource& source : blueprint.vectors()) {
    const std::vector<float> values = source(blueprint.checkpoint());
    if (values.size() * sizeof(float) != *bytes) throw std::logic_error("a vector changed size");
    void* device = arena.take(region::kWeights, *bytes);
    backend_.upload(device, values.data(), *bytes++);
    vectors_.push_back(static_cast<const float*>(device));
  }
}

void ResidentModel::load_matrices(const Blueprint& blueprint, std::span<const Selection> selections,
                                  Arena& arena) {
  const std::vector<MatrixSource>& sources = blueprint.matrices();
  const auto desc_of = [&](const MatrixSource& source) -> const WeightDesc& {
    return blueprint.needs().operations[static_cast<int>(source.reader)].problem.weight();
  };
  const size_t readers = std::clamp(usable_cores(), 2, kMaxReaders);
  size_t total_bytes = 0;
  for (const MatrixSource& source : sources) total_bytes += desc_of(source).stored_bytes();
  Progress progress("loading the weights", total_bytes);
  std::deque<std::future<HostWeight>> reads;
  size_t bytes_ahead = 0;
  auto unread = sources.begin();
  for (const MatrixSource& source : sources) {
    for (; unread != sources.end() && reads.size() < readers; ++unread) {
      const size_t bytes = desc_of(*unread).stored_bytes();
      if (!reads.empty() && bytes_ahead + bytes > kReadAheadBytes) break;
      bytes_ahead += bytes;
      reads.push_back(std::async(std::launch::async, [&, unread] {
        return read_weight(blueprint.checkpoint(), desc_of(*unread), unread->modules);
      }));
    }
    const HostWeight weight = reads.front().get();
    reads.pop_front();
    const Layout layout = selections[static_cast<int>(source.reader)].layout;
    void* destination = arena.take(region::kWeights, packed_bytes(layout, weight.desc));
    matrices_.push_back(backend_.pack(weight, layout, destination, workspace_));
    bytes_ahead -= weight.desc.stored_bytes();
    progress.advance(weight.desc.stored_bytes());
  }
}

}  // namespace nybble

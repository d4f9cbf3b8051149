#include "models/resident.h"

#include <algorithm>
#include <deque>
#include <future>
#include <stdexcept>

#include "catalog/layouts.h"
#include "checkpoint/parallel.h"
#include "checkpoint/progress.h"
#include "core/host.h"

namespace nybble {
namespace {

// Reading may check, quantize or make up a matrix, so several are read while one is packed.
constexpr int kMostReaders = 8;
constexpr size_t kReadAheadBytes = size_t{1} << 30;

HostWeight read_weight(Checkpoint& checkpoint, const WeightDesc& desc,
                       const std::vector<std::string>& modules) {
  HostWeight weight{desc, std::vector<WeightPart>(modules.size())};
  // Few stacks of experts fit in kReadAheadBytes, so each has several readers of its own.
  const int threads = std::min({desc.experts, usable_cores(), kMostReaders});
  run_in_parallel(modules.size(), threads, [&](size_t part) {
    const int rows = desc.part_rows[part % desc.part_rows.size()];
    weight.parts[part] = checkpoint.read_matrix(modules[part], rows, desc.cols);
  });
  return weight;
}

}  // namespace

ResidentModel::ResidentModel(const Blueprint& blueprint, std::span<const Selection> selections,
                             const MemoryPlan& plan, Backend& backend, Arena& arena)
    : workspace_{arena.take(plan.bytes.workspace), plan.bytes.workspace} {
  const ModelNeeds& needs = blueprint.needs();
  bind_kernels(selections, backend);
  for (const size_t bytes : needs.activation_bytes_per_row) {
    buffers_.push_back(arena.take(bytes * plan.max_num_batched_tokens));
  }
  for (const size_t bytes : needs.state_bytes_per_slot) {
    states_.push_back({arena.take(bytes * plan.allocated_slots), bytes});
  }
  for (const size_t bytes : needs.log_bytes_per_row) {
    logs_.push_back(arena.take(bytes * 2 * plan.verified_rows));
  }
  place_caches(blueprint, plan.allocated_pages(), arena);
  load_vectors(blueprint, backend, arena);
  // The matrices have been described, so a stray tensor is reported before the long read.
  skipped_tensors_ = blueprint.checkpoint().account_for_tensors();
  load_matrices(blueprint, selections, backend, arena);
  backend.synchronize();
}

void ResidentModel::run(OpId operation, int rows, const OpArgs& args) const {
  (*range(operation, rows).launcher)(args, workspace_);
}

const ResidentModel::RowRange& ResidentModel::range(OpId operation, int rows) const {
  const RowRange* found = kernels_[static_cast<int>(operation)].data();
  while (rows > found->max_rows) ++found;  // The last range has no end.
  return *found;
}

void ResidentModel::copy(Backend& backend, std::span<const Pool> pools, int from, int to) {
  for (const auto& [data, bytes] : pools)
    backend.copy(data + to * bytes, data + from * bytes, bytes);
}

void ResidentModel::bind_kernels(std::span<const Selection> selections, const Backend& backend) {
  for (const Selection& selection : selections) {
    if (selection.choices.empty()) throw std::logic_error("an operation has no kernel");
    std::vector<RowRange>& ranges = kernels_.emplace_back();
    for (const KernelChoice& choice : selection.choices) {
      const Launcher* launcher = backend.find_launcher(choice.kernel->name);
      if (launcher == nullptr) throw std::logic_error("a chosen kernel has no launcher");
      ranges.push_back({choice.max_rows, choice.kernel, launcher});
    }
  }
}

void ResidentModel::place_caches(const Blueprint& blueprint, int pages, Arena& arena) {
  const ModelNeeds& needs = blueprint.needs();
  for (const size_t bytes : needs.cache_bytes_per_page) {
    pages_.push_back({arena.take(bytes * pages), bytes});
  }
  auto pool = pages_.begin();
  for (const std::string& module : blueprint.cache_modules()) {
    KvCache& cache = caches_.emplace_back();
    cache.keys = pool++->data;
    cache.values = pool++->data;
    const std::optional<KvScales> scales = blueprint.checkpoint().read_kv_scales(module);
    if (needs.kv_type != KvType::e4m3) continue;
    if (scales) {
      cache.key_scale = scales->key;
      cache.value_scale = scales->value;
    } else {
      ++unscaled_caches_;
    }
  }
}

void ResidentModel::load_vectors(const Blueprint& blueprint, Backend& backend, Arena& arena) {
  auto bytes = blueprint.needs().vector_bytes.begin();
  for (const VectorSource& source : blueprint.vectors()) {
    const std::vector<float> values = source(blueprint.checkpoint());
    if (values.size() * sizeof(float) != *bytes) throw std::logic_error("a vector changed size");
    void* device = arena.take(*bytes);
    backend.upload(device, values.data(), *bytes++);
    vectors_.push_back(static_cast<const float*>(device));
  }
}

void ResidentModel::load_matrices(const Blueprint& blueprint, std::span<const Selection> selections,
                                  Backend& backend, Arena& arena) {
  const std::vector<MatrixSource>& sources = blueprint.matrices();
  const auto desc_of = [&](const MatrixSource& source) -> const WeightDesc& {
    return blueprint.needs().operations[static_cast<int>(source.reader)].problem.weight;
  };
  const size_t readers = std::clamp(usable_cores(), 2, kMostReaders);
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
    void* destination = arena.take(packed_bytes(layout, weight.desc));
    matrices_.push_back(backend.pack(weight, layout, destination, workspace_));
    bytes_ahead -= weight.desc.stored_bytes();
    progress.advance(weight.desc.stored_bytes());
  }
}

}  // namespace nybble

#include "graph/loader.h"

#include <algorithm>
#include <future>
#include <stdexcept>

#include "base/host.h"
#include "base/parallel.h"
#include "base/progress.h"

namespace nybble {
namespace {

// Reading may check, quantize or make up a weight, so several are read while one is packed.
constexpr int kMaxReaders = 8;
constexpr size_t kReadAheadBytes = size_t{1} << 30;

HostWeight read_weight(Checkpoint& checkpoint, const Weight& weight) {
  HostWeight host{weight.desc, std::vector<WeightPart>(weight.matrices.size())};
  // Few stacks of experts fit in kReadAheadBytes, so each has several readers of its own.
  const int threads = std::min({weight.desc.experts, usable_cores(), kMaxReaders});
  run_in_parallel(host.parts.size(), threads, [&](size_t part) {
    host.parts[part] = checkpoint.load_matrix(weight.matrices[part]);
  });
  return host;
}

}  // namespace

int load_kv_scales(const Graph& graph, std::span<CacheAddress> caches) {
  std::vector<size_t> unscaled;
  for (size_t index = 0; index < caches.size(); ++index) {
    const Cache& cache = graph.caches()[index];
    if (!cache.derive_scales) continue;
    const std::optional<KvScales> stored = graph.checkpoint().read_kv_scales(cache.module);
    if (!graph.kv_format().is_scaled()) continue;
    if (stored) {
      caches[index].scales = *stored;
    } else {
      unscaled.push_back(index);
    }
  }
  run_in_parallel(unscaled.size(), usable_cores(), [&](size_t task) {
    const size_t index = unscaled[task];
    caches[index].scales = graph.caches()[index].derive_scales(graph.checkpoint());
  });
  return static_cast<int>(unscaled.size());
}

std::vector<const float*> load_vectors(const Graph& graph, const ModelBuffers& buffers,
                                       Backend& backend) {
  std::vector<const float*> addresses(graph.vectors().size());
  const auto load = [&](bool of_tower, std::byte* start) {
    std::vector<float> all;
    for (size_t index = 0; index < addresses.size(); ++index) {
      const Vector& vector = graph.vectors()[index];
      if (vector.of_tower != of_tower) continue;
      const std::vector<float> values = vector.read(graph.checkpoint());
      if (values.size() != vector.size) throw std::logic_error("a vector changed size");
      addresses[index] = reinterpret_cast<const float*>(start) + all.size();
      all.insert(all.end(), values.begin(), values.end());
      all.resize(round_up(all.size(), kBufferAlignment / sizeof(float)));
    }
    backend.upload(start, all.data(), all.size() * sizeof(float));
  };
  load(false, buffers.vectors);
  const ModelBuffers::Tower& tower = buffers.tower;
  if (tower.vectors != nullptr) load(true, tower.vectors);
  if (tower.host_vectors != nullptr)
    backend.copy(tower.host_vectors, tower.vectors, tower.vector_bytes);
  return addresses;
}

void load_weights(const Graph& graph, const Analysis& analysis,
                  std::span<const Selection> selections, const ModelBuffers& buffers,
                  Backend& backend, Addresses& addresses) {
  // A tower's weights are the last, and the plan may leave them out.
  const auto left_out = std::ranges::find_if(analysis.owners, [&](int owner) {
    return analysis.needs.operations[owner].of_tower() && buffers.weights[owner].first == nullptr;
  });
  const auto weights = std::span(graph.weights()).first(left_out - analysis.owners.begin());
  std::vector<std::future<HostWeight>> reads(weights.size());
  const auto start_reading = [&](size_t index) {
    if (reads[index].valid()) return;
    reads[index] = std::async(std::launch::async, read_weight, std::ref(graph.checkpoint()),
                              std::cref(weights[index]));
  };
  const auto bytes_of = [&](size_t index) { return weights[index].desc.stored_bytes(); };

  // A drafter's weights come last but take longest, so they are quantized while the others load.
  size_t total_bytes = 0;
  size_t early_bytes = 0;
  for (size_t index = 0; index < weights.size(); ++index) {
    total_bytes += bytes_of(index);
    if (!weights[index].matrices.front().narrowed) continue;
    early_bytes += bytes_of(index);
    if (early_bytes <= kReadAheadBytes) start_reading(index);
  }

  std::optional<Progress> progress;
  if (graph.rank() == 0) progress.emplace("loading the weights", total_bytes);
  const size_t readers = std::clamp(usable_cores(), 2, kMaxReaders);
  std::vector<int> loaded(selections.size());  // of each operation's layers
  addresses.weight_fetches.resize(weights.size());
  const auto place = [&](size_t index, const HostWeight& weight) {
    const int owner = analysis.owners[index];
    const int layer = loaded[owner]++;
    if (const auto* stack = buffers.experts ? buffers.experts->stack_of(owner) : nullptr) {
      return buffers.experts->load(backend, *stack, layer, weight, buffers.workspace);
    }
    const auto [first, pitch] = buffers.weights[owner];
    std::byte* home = first + layer * pitch;
    std::byte* landing =
        analysis.needs.operations[owner].of_tower() ? buffers.tower.landing : nullptr;
    PackedWeight packed = backend.pack(weight, selections[owner].layout,
                                       landing != nullptr ? landing : home, buffers.workspace);
    if (landing != nullptr) {
      backend.copy(home, landing, pitch);
      addresses.weight_fetches[index] = {landing, home, pitch};
    }
    return packed;
  };
  size_t bytes_ahead = 0;
  for (size_t index = 0, unread = 0; index < weights.size(); ++index) {
    for (; unread < std::min(weights.size(), index + readers); ++unread) {
      if (unread > index && bytes_ahead + bytes_of(unread) > kReadAheadBytes) break;
      bytes_ahead += bytes_of(unread);
      start_reading(unread);
    }
    addresses.weights.push_back(place(index, reads[index].get()));
    bytes_ahead -= bytes_of(index);
    if (progress) progress->advance(bytes_of(index));
  }
  if (buffers.experts) buffers.experts->fill_cache(backend);
}

}  // namespace nybble

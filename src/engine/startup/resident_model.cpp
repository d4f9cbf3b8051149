#include "engine/startup/resident_model.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/startup/arena_memory.h"
#include "engine/startup/model_spec.h"
#include "graph/loader.h"

namespace nybble {
namespace {

DeviceMemory allocate_mailbox(Backend& backend, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (DeviceMemory memory = backend.allocate_mapped(bytes)) return memory;
  fail("cannot pin {} of host memory for the n-gram rows; lower --max-num-batched-tokens",
       size_text(bytes));
}

}  // namespace

ResidentModel::ResidentModel(Backend& backend, const ModelSpec& spec,
                             std::span<const Selection> selections, const MemoryPlan& plan,
                             DeviceMemory host_memory, Communicator* peers)
    : cache_layout_(form_cache_groups(spec.needs().caches)),
      device_memory_(allocate_arena(backend, plan.bytes.arena())),
      host_memory_(std::move(host_memory)),
      mailbox_(allocate_mailbox(backend, spec.graph().mailbox_bytes(plan.max_num_batched_tokens))),
      buffers_(place(spec, selections, plan, backend.device())),
      executable_(spec.graph(), spec.analysis(), selections, load(spec, selections, backend, peers),
                  buffers_.model, backend) {}

DeviceBuffers ResidentModel::place(const ModelSpec& spec, std::span<const Selection> selections,
                                   const MemoryPlan& plan, const DeviceInfo& device) const {
  Arena on_device(device_memory_.get(), plan.bytes.arena());
  Arena on_host(host_memory_.get(), plan.on_host.arena());
  return {on_device, on_host, spec.needs(), selections, cache_layout_, plan, device};
}

Addresses ResidentModel::load(const ModelSpec& spec, std::span<const Selection> selections,
                              Backend& backend, Communicator* peers) const {
  const Graph& graph = spec.graph();
  const ModelBuffers& buffers = buffers_.model;
  Addresses addresses{
      .replay_buffers = buffers.replay_buffers, .mailbox = mailbox_.get(), .peers = peers};
  for (size_t value = 0; value < graph.values().size(); ++value) {
    const Graph::Storage& storage = graph.values()[value];
    const size_t offset = spec.analysis().offsets[value];
    std::byte* address = storage.of_tower
                             ? buffers.tower.activations + offset * buffers.tower.activation_tokens
                             : buffers.activations + offset * buffers.activation_tokens;
    addresses.values.push_back(storage.bytes_per_token > 0 ? address : nullptr);
  }
  for (int layer = 0; layer < std::ssize(graph.caches()); ++layer) {
    CacheAddress& cache = addresses.caches.emplace_back();
    cache.group = cache_layout_.layers[layer].group;
    for (int array = 0; array < std::ssize(graph.caches()[layer].spec.bytes); ++array) {
      cache.arrays.push_back(buffers_.cache.array(layer, array));
    }
  }
  const int derived = load_kv_scales(graph, addresses.caches);
  addresses.vectors = load_vectors(graph, buffers, backend);

  // The matrices have been described, so a stray tensor is reported before the long read.
  for (const SkippedTensors& skipped :
       spec.checkpoint().account_for_tensors(spec.info().architecture)) {
    if (graph.rank() != 0) break;
    log_info("skipped {} tensor{} ({})", skipped.count, skipped.count == 1 ? "" : "s",
             skipped.reason);
  }
  if (derived > 0 && graph.rank() == 0) {
    log_info(
        "the checkpoint has no KV-cache scales for {} of its layers, so the FP8 cache takes them "
        "from bounds on the weights",
        derived);
  }
  load_weights(graph, spec.analysis(), selections, buffers, backend, addresses);
  backend.synchronize();
  return addresses;
}

}  // namespace nybble

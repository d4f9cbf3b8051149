#include "graph/expert_cache.h"

#include <algorithm>
#include <utility>

#include "kernels/catalog/layouts.h"

namespace nybble {
namespace {

// A step streams once each expert has this many tokens on average. Routers favor some experts, so a
// smaller one leaves many unused, and computes too little to hide anything.
constexpr int kStreamedTokensPerExpert = 16;
// An array with less than this for an expert is sent whole, since a copy costs the time of that
// much.
constexpr size_t kSmallArrayBytes = 64 << 10;

WeightDesc with_experts(WeightDesc desc, int experts) {
  desc.experts = experts;
  return desc;
}

}  // namespace

ExpertBuffers::ExpertBuffers(Arena& device, Arena& host, const ModelNeeds& needs,
                             std::span<const Selection> selections, int cached_experts)
    : capacity(cached_experts) {
  const auto [gate_up, down] =
      needs.offloadable.value();  // NOLINT(bugprone-unchecked-optional-access)
  shape = needs.operations[gate_up].problem.route();
  layers = needs.operations[gate_up].count;
  const auto take_stack = [&](int operation) {
    const WeightDesc& desc = needs.operations[operation].problem.weight();
    const Layout layout = selections[operation].layout;
    const size_t layer_bytes = round_up(packed_bytes(layout, desc), kBufferAlignment);
    return Stack{
        operation,
        layout,
        desc,
        expert_array_bytes(layout, desc),
        device.take(region::kExperts, packed_bytes(layout, with_experts(desc, num_places()))),
        host.take(region::kExperts, layers * layer_bytes),
        layer_bytes};
  };
  stacks = {take_stack(gate_up), take_stack(down)};
  places = device.take<int32_t>(region::kExperts, size_t{1} * layers * shape.experts());
  entries = device.take<CachedExpert>(region::kExperts, size_t{1} * layers * capacity);
  counts = device.take<ExpertCounts>(region::kExperts, 1);
}

const ExpertBuffers::Stack* ExpertBuffers::stack_of(int operation) const {
  const auto* found = std::ranges::find(stacks, operation, &Stack::operation);
  return found != stacks.end() ? found : nullptr;
}

std::vector<ExpertArray> ExpertBuffers::arrays(int layer) const {
  std::vector<ExpertArray> all;
  for (const Stack& stack : stacks) {
    size_t before = 0;
    for (const size_t bytes : stack.arrays) {
      all.push_back({stack.host + layer * stack.layer_bytes + before * shape.experts(),
                     stack.device + before * num_places(), bytes});
      before += bytes;
    }
  }
  return all;
}

// The device's stack holds nothing yet, so the layer is packed there.
PackedWeight ExpertBuffers::load(Backend& backend, const Stack& stack, int layer,
                                 const HostWeight& weight, Workspace scratch) const {
  PackedWeight packed = backend.pack(weight, stack.layout, stack.device, scratch);
  backend.copy(stack.host + layer * stack.layer_bytes, stack.device,
               packed_bytes(stack.layout, stack.desc));
  packed.desc.experts = num_places();
  packed.expert_places = places + size_t{1} * layer * shape.experts();
  return packed;
}

// Each layer's cache starts with its first experts.
void ExpertBuffers::fill_cache(Backend& backend) const {
  std::vector<int32_t> all_places;
  std::vector<CachedExpert> all_entries;
  for (int layer = 0; layer < layers; ++layer) {
    const int first = first_cached(layer);
    for (int expert = 0; expert < shape.routed; ++expert) {
      all_places.push_back((expert < capacity ? first : first_spare(layer)) + expert);
      if (expert < capacity) all_entries.push_back({expert, 0});
    }
    if (shape.shared) all_places.push_back(first + capacity);
    for (const auto& [host, device, bytes] : arrays(layer)) {
      backend.copy(device + first * bytes, host, capacity * bytes);
      if (shape.shared)
        backend.copy(device + (first + capacity) * bytes, host + shape.routed * bytes, bytes);
    }
  }
  backend.upload(places, all_places.data(), std::span(all_places).size_bytes());
  backend.upload(entries, all_entries.data(), std::span(all_entries).size_bytes());
  backend.fill(counts, 0, sizeof *counts);
}

ExpertCache::ExpertCache(Backend& backend, ExpertBuffers buffers, std::vector<int> visits)
    : backend_(backend),
      buffers_(std::move(buffers)),
      visits_(std::move(visits)),
      stream_(backend.make_copy_stream()),
      reached_(backend.make_event()),
      arrived_{stream_->make_event(), stream_->make_event()},
      places_(size_t{1} * buffers_.layers * buffers_.shape.experts()) {}

bool ExpertCache::streams(int num_tokens) const {
  return num_tokens * buffers_.shape.top_k >= kStreamedTokensPerExpert * buffers_.shape.routed;
}

void ExpertCache::bind(int visit, FetchExpertsArgs& args) const {
  const int layer = visits_[visit];
  args.places = buffers_.places + size_t{1} * layer * buffers_.shape.experts();
  args.cache = buffers_.entries + size_t{1} * layer * buffers_.capacity;
  args.capacity = buffers_.capacity;
  args.first_cached = buffers_.first_cached(layer);
  args.first_spare = buffers_.first_spare(layer);
  args.counts = buffers_.counts;
  const std::vector<ExpertArray> arrays = buffers_.arrays(layer);
  args.num_arrays = static_cast<int>(arrays.size());
  std::ranges::copy(arrays, args.arrays);
}

void ExpertCache::begin_streaming() {
  backend_.download(places_.data(), buffers_.places, std::span(places_).size_bytes());
  next_visit_ = 0;
}

// The layer before has left its spare places by now, and the next may have them. Where a loop goes
// back to a layer that has this one's, that must wait for its own turn.
void ExpertCache::await_visit(int visit) {
  reached_->record();
  stream_->wait_for(*reached_);
  if (next_visit_ <= visit) send(visit);
  const int parity = visits_[visit] % 2;
  if (visit + 1 < std::ssize(visits_) && visits_[visit + 1] % 2 != parity) send(visit + 1);
  backend_.wait_for(*arrived_[parity]);
}

// A warm-up leaves out layers, and with them the wait for what was sent.
void ExpertCache::end_streaming() {
  for (const std::unique_ptr<Event>& event : arrived_) backend_.wait_for(*event);
}

void ExpertCache::send(int visit) {
  const int layer = visits_[visit];
  const int routed = buffers_.shape.routed;
  const int32_t* places = &places_[size_t{1} * layer * buffers_.shape.experts()];
  for (const auto& [host, device, bytes] : buffers_.arrays(layer)) {
    const bool whole = bytes < kSmallArrayBytes;
    for (int first = 0, end = 0; first < routed; first = end + 1) {
      for (end = first; end < routed && (whole || places[end] < buffers_.first_cached(layer));)
        ++end;
      if (end == first) continue;
      stream_->copy(device + (buffers_.first_spare(layer) + first) * bytes, host + first * bytes,
                    (end - first) * bytes);
    }
  }
  arrived_[layer % 2]->record();
  next_visit_ = visit + 1;
}

}  // namespace nybble

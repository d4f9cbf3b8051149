// What a model asks of a device, as plain data.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/cache_spec.h"
#include "kernels/catalog/catalog.h"

namespace nybble {

// Which tokens of a step an operation sees.
enum class TokenScope : uint8_t {
  step,       // all of them
  sequence,   // all of them, but its kernel is chosen by the longest sequence
  decodes,    // as `sequence`, but no sequence has more than one
  logits,     // one slice of those that need logits
  offloaded,  // as `step`, but none unless the plan keeps experts in host memory
  patches,    // of one image, between steps
  image,      // that image's tokens
};

// The operations, or the nodes, that a GEMM's launch might compute too. See LinearArgs and MoeArgs.
struct NeighborIds {
  using Id = std::optional<int>;
  Id norm;     // writes its input, or reads what an all_reduce writes
  Id sibling;  // a narrow layer that reads the same input
  Id next;     // the layer that alone reads its output
  Id route;    // these three are the rest of a mixture
  Id down;
  Id combine;

  std::array<Id, 6> all() const { return {norm, sibling, next, route, down, combine}; }
  NeighborIds only(const Fusions& fusions) const {
    const auto kept = [](bool fused, Id id) { return fused ? id : std::nullopt; };
    return {kept(fusions.norm, norm), kept(fusions.sibling, sibling), kept(fusions.next, next),
            kept(fusions.moe, route), kept(fusions.moe, down),        kept(fusions.moe, combine)};
  }
  // The one in whose place the launch runs, if that is not the GEMM's own.
  Id first() const { return norm ? norm : route; }

  bool operator==(const NeighborIds&) const = default;
};

// The layers that share a name and a problem, such as every "mlp.down_proj".
struct Operation {
  std::string name;
  Problem problem;
  TokenScope scope = TokenScope::step;
  std::optional<int> tied_to;  // the earlier operation whose weight this one reads
  int count = 1;
  bool drafts = false;  // it is the drafter's, and the output does not depend on it
  int repeats = 0;      // launches of a step beyond `count`, where a loop runs its layers again
  NeighborIds neighbors;

  int launches() const { return count + repeats; }
  bool of_tower() const { return scope >= TokenScope::patches; }
  bool has_weight() const { return problem.is<EmbedProblem>() || problem.is_gemm(); }
  bool owns_weight() const { return has_weight() && !tied_to; }
};

// The share of the routed experts that at least one of that many tokens chooses, on average, if
// they choose evenly.
inline double share_of_experts_used(const RouteShape& shape, double tokens) {
  return shape.routed == 0 ? 0 : 1 - std::pow(1 - 1.0 * shape.top_k / shape.whole().routed, tokens);
}

// Sizes are for each of an image's tokens. All are 0 without a tower.
struct TowerNeeds {
  std::vector<size_t> vector_bytes;
  size_t activation_bytes_per_token = 0;
  size_t embedding_bytes_per_token = 0;
  int pixels_per_token = 0;
  int patches_per_token = 0;
  // The plan's largest image lies between these.
  int min_tokens = 0;
  int max_tokens = 0;
  bool max_chosen = false;  // by the user
  bool has_mrope = false;
};

// The operations of the mixtures that may lie in host memory: those of the decoder's commonest
// kind.
struct OffloadableExperts {
  int gate_up;
  int down;
};

struct ModelNeeds {
  std::vector<Operation> operations;
  std::vector<size_t> vector_bytes;  // norm weights and the like
  size_t activation_bytes_per_token = 0;
  std::vector<size_t> replay_bytes_per_token;  // of each buffer for tokens that may be rejected
  std::vector<CacheSpec> caches;
  KvFormat kv_format = kBf16Kv;
  int vocab = 0;
  int max_positions = 0;
  int max_drafts = 0;          // for a sequence in a step; 0 without speculation
  bool drafts_blocks = false;  // one pass of the drafter makes all a sequence's drafts
  TowerNeeds tower;
  std::optional<OffloadableExperts> offloadable;

  bool has_drafter() const { return std::ranges::any_of(operations, &Operation::drafts); }
  // Whether that is an embedding whose table no head reads.
  bool is_untied_embedding(int index) const {
    return operations[index].problem.is<EmbedProblem>() &&
           std::ranges::count(operations, index, &Operation::tied_to) == 0;
  }
  size_t state_bytes_per_sequence() const { return cache_bytes(true); }
  size_t kv_bytes_per_token() const { return cache_bytes(false) / kKvBlockTokens; }

 private:
  size_t cache_bytes(bool recurrent) const {
    size_t sum = 0;
    for (const CacheSpec& spec : caches) {
      if ((spec.kind == CacheSpec::Kind::recurrent) != recurrent) continue;
      for (const size_t bytes : spec.bytes) sum += bytes;
    }
    return sum;
  }
};

}  // namespace nybble

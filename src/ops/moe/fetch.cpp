#include "ops/moe/fetch.h"

#include <algorithm>
#include <set>
#include <utility>

namespace nybble::reference {

void fetch_experts(const FetchExpertsArgs& args, std::span<const int32_t> experts) {
  std::set<int> used(experts.begin(), experts.end());
  used.erase(args.shape.routed);
  std::vector<std::pair<int, int>> unused;  // minus the age, and the entry
  for (int entry = 0; entry < args.capacity; ++entry) {
    CachedExpert& cached = args.cache[entry];
    cached.age = used.contains(cached.expert) ? 0 : std::min(cached.age + 1, CachedExpert::kMaxAge);
    if (cached.age > 0) unused.emplace_back(-cached.age, entry);
  }
  std::ranges::sort(unused);

  auto victim = unused.begin();
  for (const int expert : used) {
    ++args.counts->used;
    if (args.places[expert] >= args.first_cached) continue;
    ++args.counts->fetched;
    if (victim != unused.end()) {
      const int entry = victim++->second;
      const int evicted = std::exchange(args.cache[entry], {expert, 0}).expert;
      args.places[evicted] = args.first_spare + evicted;
      args.places[expert] = args.first_cached + entry;
    }
    for (const auto& [host, device, bytes] : std::span(args.arrays, args.num_arrays)) {
      std::copy_n(host + expert * bytes, bytes, device + args.places[expert] * bytes);
    }
  }
}

}  // namespace nybble::reference

// The cases of fetch_experts. Here the host's arrays lie on the device too.
#include <algorithm>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

// `largest` is the bytes of an expert in the first array.
void prepare_fetch(const RouteShape& shape, int capacity, int num_tokens, size_t largest,
                   Trial& trial, Random& random, const Precision& /*precision*/) {
  const int first_spare = 3;
  const int first_cached = first_spare + shape.routed + 2;
  const std::vector<int32_t> order = random.permutation(shape.routed);
  std::vector<int32_t> place_list(shape.routed);
  std::vector<CachedExpert> entries;
  for (int i = 0; i < shape.routed; ++i) {
    place_list[order[i]] = i < capacity ? first_cached + i : first_spare + order[i];
    const int age = i % 7 == 6 ? CachedExpert::kMaxAge : random.below(4);
    if (i < capacity) entries.push_back({order[i], age});
  }
  const int columns = shape.whole().experts();
  Buffer& logits = trial.add_matrix("logits", Type::f32, num_tokens, columns, 1);
  std::vector<float> values(size_t{1} * num_tokens * columns);
  for (float& value : values) value = random.normal();
  const Buffer* bias =
      shape.sigmoid ? &trial.add_array("bias", separating_bias(shape.whole(), values, random))
                    : nullptr;
  for (size_t i = 0; i < values.size(); ++i) logits.set(i / columns, i % columns, values[i]);
  Buffer& places = trial.add_array("places", place_list);
  Buffer& cache = trial.add_array("cache", entries);
  Buffer& counts = trial.add_array("counts", std::vector<ExpertCounts>{{int64_t{1} << 40, 5}});

  const std::array<size_t, 3> sizes = {largest, 0, 48};
  std::vector<const Buffer*> arrays;  // the host's and the device's in turn
  for (const size_t bytes : sizes) {
    std::vector<uint8_t> content(std::max<size_t>(bytes * shape.routed, 1));
    for (uint8_t& byte : content) byte = random.below(255);
    arrays.push_back(&trial.add_array("host", content));
    arrays.push_back(&trial.buffers.emplace_back("device", Type::bytes, first_cached + capacity + 1,
                                                 std::max<size_t>(bytes, 1)));
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [=, &logits, &places, &cache, &counts](const Addresses& at) {
    FetchExpertsArgs args{shape,     at(logits), logits.stride(), num_tokens,  at(places),
                          at(cache), capacity,   first_cached,    first_spare, at(counts)};
    for (const size_t bytes : sizes) {
      const size_t index = args.num_arrays++;
      args.arrays[index] = {at(*arrays[2 * index]), at(*arrays[2 * index + 1]), bytes};
    }
    if (bias != nullptr) args.bias = at(*bias);
    return args;
  };
  trial.expect_as<FetchExpertsArgs>([](const FetchExpertsArgs& args) {
    reference::fetch_experts(args, reference::choose_experts({.shape = args.shape,
                                                              .logits = args.logits,
                                                              .stride = args.stride,
                                                              .num_tokens = args.num_tokens,
                                                              .bias = args.bias})
                                       .experts);
  });
}

Case make_fetch(const RouteShape& shape, int capacity, int num_tokens, size_t largest = 64) {
  return {format_text("e{}-k{}{}-c{}-r{}-b{}", shape.experts(), shape.top_k,
                      shape.sigmoid ? "-sigmoid" : "", capacity, num_tokens, largest),
          FetchExpertsProblem{shape}, num_tokens, num_tokens < 100,
          std::bind_front(prepare_fetch, shape, capacity, num_tokens, largest)};
}

}  // namespace

template <>
Case self_check_case(const FetchExpertsProblem& problem, int num_tokens) {
  return make_fetch(problem.route, ceil_div(problem.route.routed, 2), num_tokens);
}

template <>
void add_cases<FetchExpertsProblem>(std::vector<Case>& cases) {
  cases.push_back(make_fetch({6, 2}, 1, 1));
  cases.push_back(make_fetch({6, 2, true}, 6, 3));
  cases.push_back(make_fetch({12, 3, true}, 5, 2, 40000));
  cases.push_back(make_fetch({256, 8, true}, 131, 1));
  cases.push_back(make_fetch({256, 8, true}, 131, 8));
  cases.push_back(make_fetch({256, 8, true}, 70, 40));
  cases.push_back(make_fetch({128, 6, false, true, true}, 40, 5));
  cases.push_back(make_fetch({.routed = 8, .top_k = 4, .before = 16, .after = 8}, 3, 6));
  cases.push_back(make_fetch({512, 10, true}, 510, 17));
  cases.push_back(make_fetch({512, 16}, 300, 300, 16400));
}

}  // namespace nybble::conformance

// Random inputs on a device, on which to time an operation's kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "device/backend.h"
#include "kernels/catalog/catalog.h"

namespace nybble {

// Normally distributed values in each number format. Zeros would draw less power than a model's
// values do, and so run at a higher clock.
struct RandomValues {
  RandomValues();

  std::vector<float> floats;
  std::vector<Bf16> halves;
  std::vector<uint8_t> e4m3;
  std::vector<uint8_t> e2m1_pairs;
  std::vector<uint8_t> block_scales;
};

struct LaunchShape {
  int num_tokens = 1;       // of each sequence
  int sequences = 1;        // attention, gated_delta
  int context_len = 0;      // attention, gated_delta
  SampleSettings sampling;  // sample

  LaunchSize size() const { return {num_tokens * sequences, sequences, context_len + num_tokens}; }
};

// Holds enough copies of one problem's data that launches which take turns over them find nothing
// in a cache. Tokens choose their experts evenly.
class Workload {
 public:
  static constexpr int kTurns = 128;
  static bool supports(const Problem& problem);

  // `values` must outlive this.
  Workload(Backend& backend, const RandomValues& values, Problem problem, Layout layout,
           const LaunchShape& largest);

  // The arguments of kTurns launches, which last as long as this does. Their tokens, sequences and
  // context may not exceed those of the largest shape.
  std::vector<OpArgs> turns(const LaunchShape& shape);

 private:
  // An array, of which each turn takes the next stretch.
  struct Ring {
    std::byte* data;
    size_t bytes;
  };
  struct Routing {
    const int32_t* inverse_permutation;
    const int32_t* sorted_token_ids;
    const ExpertTile* expert_tiles;
  };
  struct Turn;

  void pack_weights(Layout layout);
  // An operation can be timed if it has one of these.
  OpArgs args_for(const LinearProblem& problem, Turn& turn);
  OpArgs args_for(const AttentionProblem& problem, Turn& turn);
  OpArgs args_for(const GatedDeltaProblem& problem, Turn& turn);
  OpArgs args_for(const DeltaRuleProblem& problem, Turn& turn);
  OpArgs args_for(const SolveTrilProblem& problem, Turn& turn);
  OpArgs args_for(const SampleProblem& problem, Turn& turn);
  OpArgs args_for(const RouteProblem& problem, Turn& turn);
  OpArgs args_for(const ExpertLinearProblem& problem, Turn& turn);
  OpArgs args_for(const CombineProblem& problem, Turn& turn);

  size_t copies_of(size_t bytes) const;
  std::byte* allocate(size_t bytes);
  template <class T>
  T* repeat(const std::vector<T>& values, size_t count);
  // The turn's next array. The first turn that asks for it creates it, from `values` or else zeros.
  template <class T>
  T* input(Turn& turn, const std::vector<T>& values, size_t count);
  template <class T>
  T* output(Turn& turn, size_t count) {
    return input(turn, std::vector<T>(), count);
  }
  Batch make_batch(const LaunchShape& shape);
  std::vector<Routing> make_routings(int tokens);

  Backend& backend_;
  const RandomValues& values_;
  Problem problem_;
  size_t rotated_bytes_;
  std::vector<DeviceMemory> memory_;
  std::vector<PackedWeight> weights_;
  std::vector<Ring> rings_;
};

}  // namespace nybble

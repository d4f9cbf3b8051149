// Sampling as ops/sampling/sampling.h defines it, a block per row and with no sort.
//
// Each token gets an integer distance from the best one, and the top-k and top-p cuts are found by
// three rounds of histograms over its digits. Sums that decide anything are integers, so the result
// does not depend on the order of the atomics.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

constexpr int kBlock = 1024;
constexpr int kWaves = kBlock / kWaveLanes;
constexpr int kDigitBits = 10;  // a histogram has one bin per thread
constexpr int kShortlist = 2 * kBlock;

// Distances count 2^-25 nats. No noise makes up for 32 nats, so tokens that far away are out.
constexpr float kUnitsPerNat = 0x1p25F;
constexpr uint32_t kOut = 1U << 3 * kDigitBits;

struct Scored {
  float value;
  Token token;
};
constexpr Token kNoToken = 0x7FFFFFFF;

NYBBLE_DEVICE bool beats(const Scored& a, const Scored& b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
}

// For tokens in rising order. A NaN counts as infinity, so that it spoils the row.
NYBBLE_DEVICE void keep_better(const Scored& item, Scored& best) {
  if (!(item.value <= best.value)) best = {fminf(item.value, INFINITY), item.token};
}

struct SampleShared {
  Scored wave_best[kWaves];
  uint64_t wave_totals[kWaves];
  uint32_t bins[kBlock];
  uint32_t cut_digit;
  uint32_t cut_before;
  uint32_t shortlisted;
  Scored shortlist[kShortlist];
};

NYBBLE_DEVICE Scored wave_best(Scored best) {
  for (int mask = kWaveLanes / 2; mask > 0; mask /= 2) {
    const Scored other{shuffle_xor(best.value, mask), shuffle_xor(best.token, mask)};
    if (beats(other, best)) best = other;
  }
  return best;
}

NYBBLE_DEVICE Scored block_best(SampleShared& shared, Scored best) {
  best = wave_best(best);
  block_sync();
  if (thread_index() % kWaveLanes == 0) shared.wave_best[thread_index() / kWaveLanes] = best;
  block_sync();
  return wave_best(shared.wave_best[thread_index() % kWaves]);
}

struct RunningSum {
  uint64_t through_me;
  uint64_t total;
};

NYBBLE_DEVICE RunningSum block_sum(SampleShared& shared, uint64_t value) {
  const int lane = thread_index() % kWaveLanes;
  const int wave = thread_index() / kWaveLanes;
  for (int gap = 1; gap < kWaveLanes; gap *= 2) {
    const int source = max(lane - gap, 0);
    const uint64_t low = shuffle(static_cast<uint32_t>(value), source);
    const uint64_t high = shuffle(static_cast<uint32_t>(value >> 32), source);
    if (lane >= gap) value += high << 32 | low;
  }
  block_sync();
  if (lane == kWaveLanes - 1) shared.wave_totals[wave] = value;
  block_sync();
  RunningSum sum{value, 0};
  NYBBLE_UNROLL_BY(4)
  for (int other = 0; other < kWaves; ++other) {
    sum.total += shared.wave_totals[other];
    if (other < wave) sum.through_me += shared.wave_totals[other];
  }
  return sum;
}

// The tokens still in question, shared out among the threads: a whole row, or the shortlist.
struct Candidates {
  const float* row;
  int count;
  const Scored* list = nullptr;

  // kLoads loads are in flight per thread: more for the passes that do little else.
  template <int kLoads = 1, class Visit>
  NYBBLE_DEVICE void for_each(Visit&& visit) const {
    if (list != nullptr) {
      NYBBLE_UNROLL_BY(1)
      for (int i = thread_index(); i < count; i += kBlock) visit(list[i]);
      return;
    }
    constexpr int kSweep = kLoads * kBlock * 4;
    const int swept = count / kSweep * kSweep;
    NYBBLE_UNROLL_BY(1)
    for (int start = thread_index() * 4; start < swept; start += kSweep) {
      Floats4 values[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) values[i] = load<Floats4>(row + start + i * kBlock * 4);
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads * 4; ++i) {
        visit(Scored{values[i / 4][i % 4], start + i / 4 * kBlock * 4 + i % 4});
      }
    }
    NYBBLE_UNROLL_BY(1)
    for (Token token = swept + thread_index(); token < count; token += kBlock) {
      visit(Scored{row[token], token});
    }
  }

  // This thread's best among those that `ceiling` beats.
  NYBBLE_DEVICE Scored best_below(const Scored& ceiling) const {
    Scored best{-INFINITY, kNoToken};
    for_each([&](const Scored& item) {
      if (beats(item, best) && beats(ceiling, item)) best = item;
    });
    return best;
  }

  // This thread's best.
  NYBBLE_DEVICE Scored best() const {
    Scored best{-INFINITY, kNoToken};
    for_each<4>([&](const Scored& item) { keep_better(item, best); });
    return best;
  }
};

NYBBLE_DEVICE bool is_finite(float value) { return fabsf(value) < INFINITY; }

// The least distance within which the weights add up to `target`; the last one if they never do.
// `each(add)` calls add(distance, weight) for this thread's share of the tokens.
template <class Each>
NYBBLE_DEVICE uint32_t find_cut(SampleShared& shared, uint32_t target, Each&& each) {
  uint32_t prefix = 0;
  NYBBLE_UNROLL_BY(1)
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    shared.bins[thread_index()] = 0;
    block_sync();
    each([&](uint32_t distance, uint32_t weight) {
      if (distance >> (shift + kDigitBits) == prefix && weight != 0) {
        shared_add(&shared.bins[distance >> shift & (kBlock - 1)], weight);
      }
    });
    block_sync();
    const uint32_t mine = shared.bins[thread_index()];
    const RunningSum sum = block_sum(shared, mine);
    if (sum.total < target) return kOut - 1;
    if (sum.through_me >= target && sum.through_me - mine < target) {
      shared.cut_digit = thread_index();
      shared.cut_before = static_cast<uint32_t>(sum.through_me - mine);
    }
    block_sync();
    prefix = prefix << kDigitBits | shared.cut_digit;
    target -= shared.cut_before;
  }
  return prefix;
}

// Draws a token at a temperature above 0. `mine` is the best of this thread's part.
NYBBLE_DEVICE Token draw(SampleShared& shared, const SampleSettings& settings, Candidates tokens,
                         float best, const Scored& mine) {
  const float coldness = 1.0F / fmaxf(settings.temperature, 1e-30F);
  const auto nats = [&](const Scored& item) { return (best - item.value) * coldness; };
  const auto to_distance = [](float gap) {
    return static_cast<uint32_t>(fminf(gap * kUnitsPerNat, static_cast<float>(kOut)));
  };
  const auto distance = [&](const Scored& item) { return to_distance(nats(item)); };

  uint32_t limit = kOut - 1;
  const auto tighten = [&](uint32_t cut) { limit = cut < limit ? cut : limit; };
  if (settings.min_p > 0) tighten(to_distance(fabsf(logf(settings.min_p))));

  if (settings.top_k > 0) {
    // The k-th best of the threads' bests is no better than the row's, and usually close to it.
    if (thread_index() == 0) shared.shortlisted = 0;
    tighten(find_cut(shared, settings.top_k, [&](auto add) { add(distance(mine), 1); }));
    tokens.for_each<4>([&](const Scored& item) {
      if (distance(item) > limit) return;
      const uint32_t place = shared_add(&shared.shortlisted, 1);
      if (place < kShortlist) shared.shortlist[place] = item;
    });
    block_sync();
    if (shared.shortlisted <= kShortlist) {
      tokens = {nullptr, static_cast<int>(shared.shortlisted), shared.shortlist};
    }
    tighten(find_cut(shared, settings.top_k, [&](auto add) {
      tokens.for_each([&](const Scored& item) { add(distance(item), 1); });
    }));
  }

  if (settings.top_p < 1) {
    const auto mass = [&](const Scored& item) {
      return distance(item) <= limit ? fast_exp(-nats(item)) : 0.0F;
    };
    uint64_t my_mass = 0;
    tokens.for_each(
        [&](const Scored& item) { my_mass += static_cast<uint64_t>(mass(item) * 0x1p40F); });
    const float to_share = 0x1p71F / static_cast<float>(block_sum(shared, my_mass).total);
    const auto target = static_cast<uint32_t>(fmaxf(settings.top_p * 0x1p31F, 1.0F));
    tighten(find_cut(shared, target, [&](auto add) {
      tokens.for_each([&](const Scored& item) {
        add(distance(item), static_cast<uint32_t>(rintf(mass(item) * to_share)));
      });
    }));
  }

  Scored winner{-INFINITY, kNoToken};
  tokens.for_each([&](const Scored& item) {
    if (distance(item) > limit) return;
    const Scored noisy{gumbel_noise(settings.seed, item.token) - nats(item), item.token};
    if (beats(noisy, winner)) winner = noisy;
  });
  return block_best(shared, winner).token;
}

NYBBLE_DEVICE void report_logprobs(SampleShared& shared, const Candidates& raw, float best,
                                   Token token, int top_count, SampleResult& result) {
  const float chosen = raw.row[token];
  float my_mass = 0;
  uint32_t larger = 0;
  raw.for_each([&](const Scored& item) {
    my_mass += fast_exp(item.value - best);
    larger += item.value > chosen ? 1 : 0;
  });
  const uint64_t mass = block_sum(shared, static_cast<uint64_t>(my_mass * 0x1p40F)).total;
  const float log_mass = logf(static_cast<float>(mass) * 0x1p-40F);
  const uint64_t rank = 1 + block_sum(shared, larger).total;
  if (thread_index() == 0) {
    result.logprob = (chosen - best) - log_mass;
    result.rank = static_cast<int32_t>(rank);
  }

  Scored mine{INFINITY, 0};
  Scored top = mine;
  for (int place = 0; place < min(top_count, raw.count); ++place) {
    if (mine.token == top.token) mine = raw.best_below(top);
    top = block_best(shared, mine);
    if (thread_index() == 0) {
      result.top_tokens[place] = top.token;
      result.top_logprobs[place] = (top.value - best) - log_mass;
    }
  }
}

// One block reads a large vocabulary in over 10 us. So with few rows, many blocks first find the
// best of each of kBlock parts of a row, a wave for each.
struct PartsKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerRow = kBlock * kWaveLanes / kThreads;
  using Shared = NoShared;

  SampleArgs args;
  Scored* bests;  // [num_tokens, kBlock]

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    constexpr int kLoads = 8;
    const int thread = block_x() * kThreads + thread_index();
    const float* row = row_of(args.logits, block_y(), args.stride);
    const auto token = [&](int first, int i) { return first + i * kBlock * kWaveLanes; };
    pdl_wait();
    Scored best{-INFINITY, kNoToken};
    for (int first = thread; first < args.vocab; first = token(first, kLoads)) {
      float values[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        values[i] = token(first, i) < args.vocab ? row[token(first, i)] : -INFINITY;
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) keep_better({values[i], token(first, i)}, best);
    }
    best = wave_best(best);
    if (thread % kWaveLanes == 0) row_of(bests, block_y(), kBlock)[thread / kWaveLanes] = best;
  }
};

struct SampleKernel {
  static constexpr int kThreads = kBlock;
  using Shared = SampleShared;

  SampleArgs args;
  float* copies;        // [num_tokens, round_up(vocab, 4)]
  const Scored* bests;  // from PartsKernel, or null

  // Penalties and masks go to a copy, since log-probabilities are those of the row as it came.
  NYBBLE_DEVICE Candidates apply_penalties(const float* raw, const SampleSettings& settings) const {
    constexpr int kLoads = 2;
    const Penalties& penalties = settings.penalties;
    float* copy = row_of(copies, block_x(), round_up(args.vocab, 4));
    const uint32_t* table = penalties.slot < 0 ? nullptr : args.penalties.words_of(penalties.slot);
    const uint32_t* mask =
        settings.mask < 0 ? nullptr : row_of(args.masks, settings.mask, mask_words(args.vocab));
    NYBBLE_UNROLL_BY(1)
    for (int start = thread_index() * 4; start < args.vocab; start += kLoads * kBlock * 4) {
      Floats4 logits[kLoads] = {};
      Words4 words[kLoads] = {};
      uint32_t allowed[kLoads] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const Token first = start + i * kBlock * 4;
        if (first >= args.vocab) break;
        logits[i] = load<Floats4>(raw + first);
        if (table != nullptr) words[i] = load<Words4>(table + first);
        allowed[i] = mask == nullptr ? ~0U : mask[first / 32] >> first % 32;
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const Token first = start + i * kBlock * 4;
        if (first >= args.vocab) break;
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) {
          logits[i][j] = (allowed[i] >> j & 1) == 0
                             ? -INFINITY
                             : penalized(logits[i][j], words[i][j], args.penalties, penalties);
        }
        store(copy + first, logits[i]);
      }
    }
    block_sync();
    if (table != nullptr && thread_index() < penalties.num_drafts) {
      const Token draft = args.penalties.drafts_of(penalties.slot)[thread_index()];
      if (draft < args.vocab && (mask == nullptr || allows(mask, draft))) {
        copy[draft] = penalized_draft(raw[draft], draft, args.penalties, penalties);
      }
    }
    block_sync();
    return {copy, args.vocab};
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SampleSettings settings = args.settings[block_x()];
    pdl_wait();
    SampleResult& result = args.results[block_x()];
    const Candidates raw{row_of(args.logits, block_x(), args.stride), args.vocab};
    Scored mine = bests != nullptr ? row_of(bests, block_x(), kBlock)[thread_index()] : raw.best();
    const Scored raw_best = block_best(shared, mine);

    Token token = is_finite(raw_best.value) ? settings.scored_token : -1;
    if (is_finite(raw_best.value) && token < 0) {
      Candidates tokens = raw;
      Scored best = raw_best;
      if (settings.penalties.slot >= 0 || settings.mask >= 0) {
        tokens = apply_penalties(raw.row, settings);
        mine = tokens.best();
        best = block_best(shared, mine);
      }
      if (is_finite(best.value)) {
        token = settings.temperature > 0 ? draw(shared, settings, tokens, best.value, mine)
                                         : best.token;
      }
    }

    if (thread_index() == 0) result.token = token;
    if (token >= 0 && settings.top_count >= 0) {
      report_logprobs(shared, raw, raw_best.value, token, settings.top_count, result);
    }
  }
};

}  // namespace

void sample(const Stream& stream, const SampleArgs& args, Workspace workspace) {
  const SampleScratch scratch(args.num_tokens, args.vocab);
  static_assert(SampleScratch::kPartsBytes == kBlock * sizeof(Scored));
  Scored* bests = nullptr;
  if (args.num_tokens <= SampleScratch::kFewRows && args.vocab >= SampleScratch::kLargeVocabulary) {
    bests = workspace_at<Scored>(workspace.data, scratch.bests);
    launch(stream, {PartsKernel::kBlocksPerRow, args.num_tokens}, PartsKernel{args, bests});
  }
  launch(stream, {args.num_tokens}, SampleKernel{args, static_cast<float*>(workspace.data), bests});
}

}  // namespace nybble::gpu

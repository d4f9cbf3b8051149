// The cases of attention, dense and sparse.
#include <cmath>

#include "kernels/selftest/attention_shapes.h"
#include "kernels/selftest/batches.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/nvfp4_cache.h"

namespace nybble::conformance {
namespace {

// Each head's query, as FP8 products see it. BF16 holds that exactly.
void round_queries(const AttentionShape& shape, int first_row, int end_row, Buffer& qkv) {
  std::vector<float> query(shape.head_dim);
  for (int row = first_row; row < end_row; ++row) {
    for (int first = 0; first < shape.key_column(); first += shape.query_pitch()) {
      for (int i = 0; i < shape.head_dim; ++i)
        query[i] = static_cast<float>(qkv.get(row, first + i));
      const std::vector<double> seen =
          quantize_activations(query, shape.head_dim, Activations::requantized, 0);
      for (int i = 0; i < shape.head_dim; ++i) qkv.set(row, first + i, static_cast<float>(seen[i]));
    }
  }
}

// Each query that must choose gets random groups. The other rows stay poisoned.
const Buffer& add_groups(const StagedBatch& batch, int budget, Trial& trial, Random& random) {
  std::vector<int32_t> groups(size_t{1} * batch.end_token() * budget, -1);
  for (const SequenceSpan& span : batch.spans) {
    for (int index = 0; index < span.query_len; ++index) {
      std::vector<int32_t> order = random.permutation(whole_groups(span.context_len + index));
      if (std::ssize(order) <= budget) continue;
      order.resize(budget);
      std::ranges::sort(order);
      std::ranges::copy(order, &groups[size_t{1} * (span.first_token + index) * budget]);
    }
  }
  return trial.add_array("groups", groups);
}

// Each query gets a state whose biases are as large as its scores, and a sink like those below.
const Buffer& add_profiles(const RelativeShape& shape, int first_row, int end_row, float score_size,
                           Buffer& qkv, Trial& trial, Random& random) {
  for (int row = first_row; row < end_row; ++row) {
    for (int column = shape.state_column(0); column < shape.width(); ++column) {
      const bool is_sink = column >= shape.sink_column(0);
      qkv.set(row, column, score_size * (is_sink ? 2.5F + random.normal() : random.normal()));
    }
  }
  qkv.set(end_row - 1, shape.width() - 1, 400);
  Buffer& profiles = trial.add_matrix("profiles", Type::bf16, shape.extent + 1, kRelativeRank, 0);
  for (int distance = 0; distance < shape.extent; ++distance)
    profiles.set_normal(distance, kRelativeRank, random, 0.25F);
  return profiles;
}

// `score_size` is the standard deviation of the scaled scores, or more with a `scale`. With a
// `budget` it is sparse attention, and with an `extent` relative attention.
void prepare_attention(const AttentionShape& shape, const BatchSpec& spec, float score_size,
                       float scale, int budget, int extent, Trial& trial, Random& random,
                       const Precision& precision) {
  const StagedBatch batch(spec, trial, random, shape);
  const CacheBuffers cache(shape, batch.kv_blocks, trial);
  const int outputs = shape.query_heads * shape.head_dim;
  const RelativeShape relative{shape, extent};
  Buffer& qkv = trial.add_matrix("qkv", Type::bf16, batch.end_token() + 1,
                                 extent > 0 ? relative.width() : shape.width(), 8);
  Buffer& out = trial.add_matrix("out", Type::bf16, batch.end_token() + 1, outputs, 8);

  // The keys and values in qkv stay poisoned: attention reads those in the cache.
  for (int row = spec.first_token; row < batch.end_token(); ++row) {
    for (int column = 0; column < shape.key_column(); ++column) {
      const bool is_gate = column % shape.query_pitch() >= shape.head_dim;
      qkv.set(row, column, random.normal() * (is_gate ? 1.5F : score_size));
    }
    for (int column = shape.gate_offset(); shape.gates_last && column < shape.width(); ++column)
      qkv.set(row, column, random.normal() * 1.5F);
  }
  for (const SequenceSpan& span : batch.spans) {
    const int first = shape.window_start(span.context_len) / kKvBlockTokens * kKvBlockTokens;
    for (int token = first; token < span.context_len + span.query_len; ++token) {
      const int kv_block = batch.block_tables[span.table_offset + token / kKvBlockTokens];
      for (int head = 0; head < shape.kv_heads; ++head) {
        const size_t entry = cache.row(kv_block * kKvBlockTokens + token % kKvBlockTokens, head);
        if (shape.kv_format == kNvfp4Kv) {
          // A lone token's values are the output, whatever their size.
          const bool is_alone = span.context_len + span.query_len == 1;
          fill_nvfp4(cache.keys, entry * shape.head_dim, shape.head_dim, false, random);
          fill_nvfp4(cache.values, entry * shape.head_dim, shape.head_dim, is_alone, random);
          continue;
        }
        cache.keys.set_normal(entry, shape.head_dim, random, 1 / cache.key_scale);
        cache.values.set_normal(entry, shape.head_dim, random, 1 / cache.value_scale);
      }
    }
  }
  // Sinks take from little of the weight to most. The last one's exponential overflows.
  Buffer* sinks = nullptr;
  if (shape.sinks) {
    sinks = &trial.add_normal("sinks", shape.query_heads, random, score_size, 2.5F * score_size);
    sinks->set(0, shape.query_heads - 1, 400);
  }
  const Buffer* groups = budget > 0 ? &add_groups(batch, budget, trial, random) : nullptr;
  const Buffer* profiles = extent > 0 ? &add_profiles(relative, spec.first_token, batch.end_token(),
                                                      score_size, qkv, trial, random)
                                      : nullptr;
  trial.args = [&, batch, cache, scale, sinks, groups, budget, profiles,
                extent](const Addresses& at) -> OpArgs {
    AttentionArgs args{cache.shape,  batch.at(at), at(qkv),      qkv.stride(),
                       cache.at(at), at(out),      out.stride(), scale};
    if (sinks != nullptr) args.sinks = at(*sinks);
    if (groups != nullptr) return SparseAttentionArgs{args, at(*groups), budget, budget};
    if (profiles != nullptr) return RelativeAttentionArgs{args, at(*profiles), extent};
    return args;
  };

  // Softmax weights are rounded as operands, and carry the FP32 error of scores of up to four
  // deviations. Their sum may be that of the rounded ones, and a gated head may be rounded before
  // its gate, whose sigmoid is approximate.
  double weight_error = precision.operand + 4 * score_size * 0x1p-20;
  // Sums in the cache's units may flush to zero, and many NVFP4 values are zero themselves.
  double lost_weights = shape.kv_format == kNvfp4Kv ? kNvfp4KvUnit * 0x1p-120 : 0;
  if (shape.sinks || extent > 0)
    lost_weights += 0x1p-100;  // A sink may leave less than FP32 can divide out.
  const Buffer unrounded = qkv;
  if (precision.activations != Activations::bf16) {
    // FP8 sums keep 14 bits, and a weight under 2^-18 of its tile's largest is dropped.
    round_queries(shape, spec.first_token, batch.end_token(), qkv);
    weight_error = 0x1p-4 + 4 * score_size * 0x1p-13;
    lost_weights = 0x1p-15;
  }
  const std::vector<reference::Sum> expected =
      budget > 0   ? reference::sparse_attention(trial.on_host<SparseAttentionArgs>())
      : extent > 0 ? reference::relative_attention(trial.on_host<RelativeAttentionArgs>())
                   : reference::attention(trial.on_host<AttentionArgs>());
  std::ranges::copy(unrounded.bytes(), qkv.bytes().begin());
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t row = spec.first_token + i / outputs;
    const size_t column = i % outputs;
    double relative_error = weight_error;
    if (shape.gated) {
      const size_t gate = column / shape.head_dim * shape.query_pitch() + shape.gate_offset() +
                          column % shape.head_dim;
      relative_error +=
          precision.operand + precision.sigmoid / reference::sigmoid(qkv.get(row, gate));
    }
    const auto [value, spread] = expected[i];
    out.expect(row, column, value,
               kRoundingDeviations * weight_error * spread + relative_error * std::abs(value) +
                   lost_weights);
  }
}

constexpr float kOrdinaryScores = 1.5F;
// One or two keys decide, the running maximum moves often, and a plain exp would overflow.
constexpr float kPeakedScores = 32;

Case make_attention(const AttentionShape& shape, const BatchSpec& batch, bool quick,
                    float score_size = kOrdinaryScores, float scale = 0) {
  return {format_text("{}-{}{}{}", shape_name(shape), batch.name,
                      score_size == kPeakedScores ? "-peaked" : "", scale != 0 ? "-scaled" : ""),
          AttentionProblem{shape}, batch.longest(), quick,
          std::bind_front(prepare_attention, shape, batch, score_size, scale, 0, 0)};
}

Case make_sparse(const SparseShape& shape, const BatchSpec& batch, bool quick,
                 float score_size = kOrdinaryScores) {
  return {format_text("{}-top{}-{}{}", shape_name(shape.attention), shape.budget, batch.name,
                      score_size == kPeakedScores ? "-peaked" : ""),
          SparseAttentionProblem{shape}, batch.longest(), quick,
          std::bind_front(prepare_attention, shape.attention, batch, score_size, 0.0F, shape.budget,
                          0)};
}

Case make_relative(const RelativeShape& shape, const BatchSpec& batch, bool quick,
                   float score_size = kOrdinaryScores) {
  return {format_text("{}-bias{}-{}{}", shape_name(shape.attention), shape.extent, batch.name,
                      score_size == kPeakedScores ? "-peaked" : ""),
          RelativeAttentionProblem{shape}, batch.longest(), quick,
          std::bind_front(prepare_attention, shape.attention, batch, score_size, 0.0F, 0,
                          shape.extent)};
}

// Runs of every length that changes how warps share a block, across the edges of KV blocks.
void add_draft_cases(std::vector<Case>& cases) {
  const BatchSpec few{"drafts", {{4, 62}, {1, 0}, {8, 130}}, 2, true};
  const BatchSpec blocks{
      "draft-blocks", {{16, 0}, {2, 63}, {11, 245}, {5, 700}, {16, 1530}}, 1, true};
  const BatchSpec lone{"drafts-5000", {{8, 4995}}, 0, true};
  BatchSpec many = decode_batch(45, 300, 0);
  many = {"drafts-many", many.sequences, 0, true};
  for (auto& [query_len, context_len] : many.sequences) query_len = 1 + context_len % 4;
  std::vector<AttentionShape> shapes = every_shape();
  std::ranges::copy(nvfp4_shapes(), std::back_inserter(shapes));
  int turn = 0;
  for (AttentionShape shape : shapes) {
    const bool quick = shape.query_heads * shape.head_dim <= 1024 || shape.kv_heads == 1;
    const float scores = ++turn % 3 == 0 ? kPeakedScores : kOrdinaryScores;
    cases.push_back(make_attention(shape, few, quick && turn % 3 != 1, scores));
    cases.push_back(make_attention(shape, blocks, false, scores));
    cases.push_back(make_attention(shape, turn % 4 < 2 ? lone : many, false));
    shape.window = turn % 2 == 0 ? 17 : 100;
    shape.causal = turn % 5 == 0;
    cases.push_back(make_attention(shape, few, quick && turn % 3 == 1));
    cases.push_back(make_attention(shape, blocks, false, scores));
  }
  cases.push_back(make_attention({8, 1, 64, 64, false, kFp8Kv, 0, false},
                                 {"draft-block", {{16, 60}}, 0, true}, true));
  cases.push_back(make_attention({16, 1, 64, 64}, {"drafts-cut", {{11, 60}}, 0, true}, true));
  cases.push_back(make_attention({24, 4, 256, 64, true, kFp8Kv}, lone, false));
  cases.push_back(make_attention({32, 8, 128, 128, false, kFp8Kv, 2048, false}, lone, false));
}

// Sinks meet each way in which a kernel ends: whole, in few or many splits, and with drafts.
void add_sink_cases(std::vector<Case>& cases) {
  for (const KvFormat format : {kBf16Kv, kFp8Kv, kNvfp4Kv}) {
    AttentionShape shape{.query_heads = 8,
                         .kv_heads = 2,
                         .head_dim = 64,
                         .rotary_dim = 64,
                         .kv_format = format,
                         .sinks = true};
    cases.push_back(make_attention(shape, {"decode", {{1, 0}, {1, 64}, {1, 700}}, 1}, true));
    cases.push_back(make_attention(shape, {"decode-lone", {{1, 330}}}, true));
    cases.push_back(make_attention(shape, decode_batch(140, 100, 0), format == kBf16Kv));
    cases.push_back(make_attention(shape, {"ragged", {{3, 0}, {40, 30}}, 1}, true));
    cases.push_back(make_attention(shape, {"late", {{20, 450}}}, true));
    cases.push_back(make_attention(shape, {"drafts", {{4, 62}, {1, 0}, {8, 130}}, 2, true}, true));
    shape.window = 128;
    cases.push_back(
        make_attention(shape, {"chunks", {{1, 190}, {300, 120}}}, false, kPeakedScores));
  }
}

// An image's tokens see one another, within a window that may be shorter than the image.
void add_bidirectional_cases(std::vector<Case>& cases) {
  for (const KvFormat format : {kBf16Kv, kFp8Kv, kNvfp4Kv}) {
    AttentionShape shape{4, 2, 64, 64, false, format, 20, false};
    cases.push_back(make_attention(shape, {"images", {{75, 60}, {3, 0}}, 1}, true));
    shape.window = 600;
    cases.push_back(make_attention(shape, {"image-late", {{70, 500}}}, format == kBf16Kv));
    shape = {32, 16, 256, 256, false, format, 1024, false};
    cases.push_back(make_attention(shape, {"image", {{280, 900}}}, false, kPeakedScores));
  }
}

// Tiles that are whole, ragged or empty, in one split or several.
void add_wide_head_cases(std::vector<Case>& cases) {
  const BatchSpec ragged{"ragged", {{1, 130}, {5, 0}, {7, 60}}, 2};
  cases.push_back(make_attention({2, 1, 328, 64, true}, ragged, true));
  for (const KvFormat format : {kBf16Kv, kFp8Kv}) {
    AttentionShape shape{4, 2, 512, 512, false, format};
    const bool is_fp8 = format == kFp8Kv;
    cases.push_back(make_attention(shape, ragged, true, kOrdinaryScores, 0.06F));
    cases.push_back(make_attention(shape, {"decode", {{1, 0}, {1, 31}, {1, 300}}, 1}, is_fp8));
    cases.push_back(make_attention(shape, {"drafts", {{4, 62}, {1, 0}}, 2, true}, !is_fp8));
    cases.push_back(make_attention(shape, decode_batch(140, 300, 0), false));
    shape = {5, 1, 512, 512, false, format};
    cases.push_back(make_attention(shape, {"tiles", {{9, 123}, {1, 4}}, 1}, is_fp8, kPeakedScores));
    shape.window = 140;
    cases.push_back(make_attention(shape, {"tiles", {{8, 250}}}, !is_fp8));
    shape = {32, 4, 512, 512, false, format};
    cases.push_back(make_attention(shape, {"decode-5000", {{1, 4999}}}, false));
    cases.push_back(make_attention(shape, {"prefill", {{150, 0}, {20, 600}}}, false));
  }
}

}  // namespace

std::optional<Case> drafts_case(const Problem& problem) {
  if (!problem.is<AttentionProblem>()) return std::nullopt;
  return make_attention(problem.as<AttentionProblem>().shape,
                        {"drafts", {{3, 190}, {1, 9}}, 1, true}, true);
}

template <>
Case self_check_case(const AttentionProblem& problem, int num_tokens) {
  return make_attention(problem.shape,
                        {format_text("r{}", num_tokens), {{1, 600}, {num_tokens, 61}}, 1}, true);
}

template <>
Case self_check_case(const SparseAttentionProblem& problem, int num_tokens) {
  return make_sparse(problem.shape,
                     {format_text("r{}", num_tokens), {{1, 600}, {num_tokens, 61}}, 1}, true);
}

template <>
Case self_check_case(const RelativeAttentionProblem& problem, int num_tokens) {
  return make_relative(problem.shape,
                       {format_text("r{}", num_tokens), {{1, 600}, {num_tokens, 61}}, 1}, true);
}

// Contexts on both sides of the extent, whole and in splits, with a warp's queries on few tokens
// and on sixteen.
template <>
void add_cases<RelativeAttentionProblem>(std::vector<Case>& cases) {
  const BatchSpec decode{"decode", {{1, 0}, {1, 64}, {1, 89}, {1, 90}, {1, 333}}, 1};
  const BatchSpec ragged{"ragged", {{3, 0}, {50, 70}}, 1};
  for (const KvFormat format : {kBf16Kv, kFp8Kv, kNvfp4Kv}) {
    const RelativeShape global{{6, 2, 128, 0, true, format}, 90};
    const RelativeShape local{{1, 1, 128, 0, false, format, 70}, 70};
    for (const RelativeShape& shape : {global, local}) {
      cases.push_back(make_relative(shape, decode, true));
      cases.push_back(make_relative(shape, ragged, true));
      cases.push_back(make_relative(shape, {"late", {{20, 450}}}, format == kBf16Kv));
      cases.push_back(
          make_relative(shape, {"drafts", {{4, 62}, {1, 0}, {8, 130}}, 2, true}, format == kFp8Kv));
      cases.push_back(make_relative(shape, decode_batch(140, 200, 0), false, kPeakedScores));
      cases.push_back(
          make_relative(shape, {"chunks", {{1, 190}, {400, 120}, {270, 0}}}, false, kPeakedScores));
    }
    cases.push_back(make_relative({{4, 2, 32, 0, true, format, 40}, 40}, ragged, true));
    cases.push_back(make_relative({{10, 1, 128, 0, true, format}, 5}, decode, false));
    for (const int window : {0, 1024}) {
      const RelativeShape full_width{{24, 8, 128, 0, true, format, window}, 1024};
      cases.push_back(make_relative(full_width, {"decode-lone", {{1, 2500}}}, false));
      cases.push_back(make_relative(full_width, {"late-turn", {{70, 1200}}}, false));
    }
  }
}

// Queries on both sides of the budget, with tails of every length, and prompts on both sides of the
// contexts at which kernels stop masking.
template <>
void add_cases<SparseAttentionProblem>(std::vector<Case>& cases) {
  const BatchSpec decode{"decode", {{1, 0}, {1, 38}, {1, 39}, {1, 200}, {1, 333}}, 1};
  const BatchSpec ragged{"ragged", {{5, 0}, {19, 30}, {3, 190}}, 2};
  const BatchSpec drafts{"drafts", {{4, 62}, {1, 0}, {3, 130}}, 2, true};
  std::vector<AttentionShape> shapes = every_shape();
  std::ranges::copy(nvfp4_shapes(), std::back_inserter(shapes));
  int turn = 0;
  for (const AttentionShape& shape : shapes) {
    const float scores = ++turn % 3 == 0 ? kPeakedScores : kOrdinaryScores;
    const bool quick = shape.kv_heads == 1 || shape.kv_format == kNvfp4Kv;
    cases.push_back(make_sparse({shape, 9}, decode, quick, scores));
    cases.push_back(make_sparse({shape, 9}, ragged, quick));
    cases.push_back(make_sparse({shape, 5}, drafts, turn % 5 == 0));
    cases.push_back(make_sparse({shape, 24}, {"prefill", {{200, 0}, {70, 900}}}, false, scores));
  }
  cases.push_back(make_sparse({{2, 1, 64, 64}, 150}, {"late", {{8, 700}}}, true));
  cases.push_back(make_sparse({{2, 1, 64, 64}, 9}, {"lone", {{1, 90}}}, true));
  for (const KvFormat format : {kBf16Kv, kFp8Kv, kNvfp4Kv}) {
    const SparseShape real{{24, 2, 256, 64, true, format}, 512};
    cases.push_back(make_sparse(real, {"decode-5000", {{1, 4998}}}, false));
    cases.push_back(make_sparse(real, {"crossing", {{20, 2040}}}, false));
    cases.push_back(
        make_sparse({{8, 1, 256, 64, true, format}, 64}, {"widened", {{600, 200}}}, false));
  }
  cases.push_back(make_sparse({{8, 1, 256, 64, true}, 512}, {"far", {{150, 25000}}}, false));
}

template <>
void add_cases<AttentionProblem>(std::vector<Case>& cases) {
  const auto add = [&](const AttentionShape& shape, const BatchSpec& batch, auto... rest) {
    cases.push_back(make_attention(shape, batch, rest...));
  };
  add_draft_cases(cases);
  add_sink_cases(cases);
  add_bidirectional_cases(cases);
  add_wide_head_cases(cases);
  const BatchSpec edges{"decode-edges", {{1, 0}, {1, 62}, {1, 63}, {1, 64}, {1, 299}}, 3};
  const BatchSpec uneven{"decode-1000+2", {{1, 999}, {1, 1}}};
  const BatchSpec lone{"decode-5000", {{1, 4999}}};
  const BatchSpec few{"ragged-short", {{2, 0}, {1, 70}, {7, 60}}, 2};
  const BatchSpec small{"ragged-small", {{3, 0}, {67, 30}}, 1};
  const BatchSpec ragged{"ragged", {{1, 200}, {64, 0}, {17, 120}, {65, 64}, {130, 37}}, 5};
  int turn = 0;
  for (const AttentionShape& shape : every_shape()) {
    // The BF16 and E4M3 forms of a shape take turns at the costlier batches.
    const bool first_half = (turn + turn / 2) % 2 == 0;
    add(shape, edges, true);
    add(shape, uneven, false, kPeakedScores);
    add(shape, few, true);
    add(shape, small, turn < 8 && first_half, first_half ? kOrdinaryScores : kPeakedScores);
    add(shape, first_half ? lone : decode_batch(40, 300, 0), false);
    if (!first_half || turn < 4) add(shape, ragged, false);
    ++turn;
  }
  // Windows that start at, before and after the edge of a KV block, in contexts that they cover or
  // not.
  const BatchSpec sliding{"sliding", {{1, 3}, {1, 126}, {1, 127}, {1, 128}, {1, 191}, {1, 700}}, 1};
  const BatchSpec chunks{"sliding-chunks", {{3, 190}, {70, 120}}, 2};
  constexpr int kWindows[] = {63, 64, 65, 100, 129, 1, 5};
  turn = 0;
  for (AttentionShape shape : every_shape()) {
    shape.window = kWindows[turn++ % std::size(kWindows)];
    const bool quick = shape.query_heads <= 9;
    add(shape, sliding, quick, turn % 3 == 0 ? kPeakedScores : kOrdinaryScores);
    add(shape, chunks, quick && shape.query_heads * shape.head_dim <= 576);
    add(shape, ragged, false, turn % 3 == 1 ? kPeakedScores : kOrdinaryScores);
    shape.window = 4096;
    add(shape, turn % 2 == 0 ? lone : few, turn % 4 == 1, kOrdinaryScores, 0.05F);
  }
  add({4, 1, 128, 128, false, kBf16Kv, 300}, {"prefill-700", {{700, 0}}}, false);
  add(kFullWidth, lone, false);
  add(kFullWidth, decode_batch(40, 300, 1), false);
  add(kFullWidth, small, false);
  add({2, 1, 256, 64, true}, {"prefill-700", {{700, 0}}}, false);
  add({4, 1, 128, 128}, {"prefill-late", {{40, 3000}}}, false);
  // Enough queries for a BF16 copy of an FP8 context, with room for only some of the sequences.
  add({12, 2, 64, 64, true, kFp8Kv}, {"many", {{260, 70}, {3, 9}, {257, 0}, {256, 100}}, 1}, false);
  add({8, 1, 256, 64, true, kFp8Kv, 200}, {"many-window", {{200, 430}, {192, 0}}}, false);
  // Few queries on long contexts, which are split among blocks.
  add({6, 1, 64, 64, true, kFp8Kv}, {"late", {{5, 450}}}, true);
  add({3, 1, 256, 64, true, kFp8Kv}, {"late-turn", {{20, 400}}}, true);
  add({6, 1, 256, 64, true, kFp8Kv}, {"late-ragged", {{3, 2500}, {30, 0}, {45, 740}}, 2}, false,
      kPeakedScores);
  add({4, 2, 128, 128, false, kBf16Kv, 900}, {"late-window", {{70, 2000}}}, false);

  for (AttentionShape shape : nvfp4_shapes()) {
    const bool quick = shape.query_heads <= 9;
    add(shape, edges, true);
    add(shape, uneven, quick && shape.kv_heads == 1, kPeakedScores);
    add(shape, few, true);
    add(shape, small, shape.head_dim == 128);
    add(shape, lone, false);
    add(shape, ragged, false, kPeakedScores);
    shape.window = kWindows[turn++ % std::size(kWindows)];
    add(shape, sliding, quick, kOrdinaryScores, 0.05F);
    add(shape, chunks, quick && shape.head_dim == 64);
  }
  add(kFullWidthNvfp4, lone, false);
  add(kFullWidthNvfp4, decode_batch(40, 300, 1), false);
  add({12, 2, 64, 64, true, kNvfp4Kv}, {"many", {{260, 70}, {3, 9}, {257, 0}, {256, 100}}, 1},
      false);
  add({8, 1, 256, 64, true, kNvfp4Kv, 200}, {"many-window", {{200, 430}, {192, 0}}}, false);
  add({6, 1, 256, 64, true, kNvfp4Kv}, {"late-ragged", {{3, 2500}, {30, 0}, {45, 740}}, 2}, false);
}

}  // namespace nybble::conformance

// The steps that a worker runs before it is ready. No request is running yet, so their sequences
// may use any slot and may share their blocks.
#include <algorithm>
#include <numeric>
#include <set>

#include "base/log.h"
#include "engine/ranks/rank_group.h"
#include "engine/worker/worker.h"

namespace nybble {
namespace {

// Adds a new sequence in the next slot. Its last `num_logits` tokens get logits.
void add_sequence(StepPlan& plan, std::vector<Token> tokens, int num_logits,
                  std::span<const int32_t> blocks, int num_groups) {
  const int query_len = static_cast<int>(tokens.size());
  const int num_blocks = ceil_div(query_len, kKvBlockTokens);
  tokens.push_back(0);
  plan.add({.slot = static_cast<int>(plan.spans.size()),
            .context_len = 0,
            .query_len = query_len,
            .capacity = num_blocks * kKvBlockTokens,
            .first_scored = query_len - num_logits,
            .num_scored = std::max(num_logits - 1, 0),
            .num_sampled = std::min(num_logits, 1),
            .settings_at = 0,
            .tokens_at = plan.append(tokens),
            .blocks_at = plan.append(blocks.first(num_groups * num_blocks)),
            .num_blocks = num_blocks},
           /*decodes=*/query_len == 1);
  plan.settings = {{.sampling = {.top_count = 0}}};
}

}  // namespace

void Worker::warm_up(std::span<const int> token_counts) {
  set_warming_up(true);
  for (const int num_tokens : token_counts) run_prompts(num_tokens);
  if (drafter_ != nullptr && !drafter_->drafts_on_host()) run_drafts(token_counts);
  set_warming_up(false);
  bool has_graphs = true;
  for (const int size : limits_.graph_sizes) has_graphs = has_graphs && capture({false, size});
  for (const int size : limits_.verified_sizes) has_graphs = has_graphs && capture({true, size});
}

void Worker::finish_warm_up() {
  if (!graphs_.empty()) check_graphs();

  // A driver may set up its copies on first use, too.
  std::vector<CacheCopy> copies = {{CacheCopy::Of::block, 0, limits_.kv_blocks}};
  if (const int last = limits_.max_num_seqs + limits_.snapshots() - 1; last > 0) {
    for (const int slot : {1, last}) {
      copies.insert(copies.end(),
                    {{CacheCopy::Of::state, 0, slot}, {CacheCopy::Of::state, slot, 0}});
    }
  }
  cache_.copy(backend_, copies);
  backend_.synchronize();
}

// Then a kernel that fails is named, and layers that repeat an earlier one are left out.
void Worker::set_warming_up(bool on) {
  model_.watch_kernels(on);
  blocks_ = on ? Executable::Blocks::distinct : Executable::Blocks::all;
}

void Worker::run_prompts(int num_tokens) {
  const int num_groups = buffers_.slots.num_groups;
  const int longest = std::min(num_tokens, limits_.max_model_len);
  std::vector<int32_t> blocks(size_t{1} * num_groups * ceil_div(longest, kKvBlockTokens));
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = i % limits_.kv_blocks;
  StepPlan plan;
  for (int length = (num_tokens - 1) % longest + 1; plan.num_tokens < num_tokens;
       length = longest) {
    add_sequence(plan, std::vector<Token>(length),
                 std::min(length, limits_.logits_per_slice - plan.num_logits), blocks, num_groups);
  }
  collect(submit(plan));
}

// For each count, as many sequences, and as many tokens in their blocks or among their drafts.
void Worker::run_drafts(std::span<const int> token_counts) {
  std::set<int> batches;
  for (const int count : token_counts) {
    if (count > limits_.max_verified_tokens) break;
    batches.insert(std::min(count, limits_.drafting_sequences()));
    batches.insert(count / (limits_.max_drafts + 1));
    prepare({.verifies = true}, count);
    drafter_->warm_up(last_.step);
  }
  const std::vector<int32_t> blocks(buffers_.slots.num_groups);
  for (const int num_seqs : batches) {
    if (num_seqs == 0) continue;
    StepPlan plan;
    for (int slot = 0; slot < num_seqs; ++slot)
      add_sequence(plan, {0}, 1, blocks, buffers_.slots.num_groups);
    plan.drafting = {.num_spans = num_seqs, .num_drafts = limits_.drafts_for(num_seqs)};
    collect(submit(plan));
  }
}

// False on a device that has no graphs.
bool Worker::capture(GraphKey key) {
  prepare({.verifies = key.verifies}, key.num_tokens);
  // A launcher may set itself up on first use, which a capture must not see.
  set_warming_up(true);
  model_.run(Stage::decoder, last_.step, blocks_);
  set_warming_up(false);
  auto graph =
      capture_with_peers(backend_, model_.peers(), [&] { model_.run(Stage::decoder, last_.step); });
  if (graph == nullptr) return false;
  graphs_[key] = std::move(graph);
  return true;
}

// Two decode steps of that many new sequences, each with a slot and blocks of its own.
std::vector<SampleResult> Worker::decode_trial(int num_seqs) {
  const int num_groups = buffers_.slots.num_groups;
  StepPlan plan;
  std::vector<int32_t> blocks(num_groups);
  for (int slot = 0; slot < num_seqs; ++slot) {
    std::iota(blocks.begin(), blocks.end(), slot * num_groups);
    const auto token = static_cast<Token>(mix_bits(slot, 0) % buffers_.vocab);
    add_sequence(plan, {token}, 1, blocks, num_groups);
  }
  std::vector<SampleResult> results;
  for (int position = 0; position < std::min(2, limits_.max_model_len); ++position) {
    const std::span<const SampleResult> samples = collect(submit(plan)).samples;
    results.insert(results.end(), samples.begin(), samples.end());
    for (StepSpan& span : plan.spans) span.context_len = kOnDevice;
  }
  return results;
}

// A graph launches the same kernels on the same numbers, so it must give the same bits. Some
// drivers have been reported to replay graphs wrongly, in some processes only.
void Worker::check_graphs() {
  const auto same = [](const SampleResult& a, const SampleResult& b) {
    return a.token == b.token && (a.token < 0 || a.logprob == b.logprob);
  };
  const int room = limits_.kv_blocks / std::max(buffers_.slots.num_groups, 1);
  const int largest = *std::prev(std::ranges::upper_bound(limits_.graph_sizes, std::min(8, room)));
  for (const int num_seqs : std::set{1, largest}) {
    const std::vector<SampleResult> replayed = decode_trial(num_seqs);
    Graphs graphs = std::exchange(graphs_, {});
    const std::vector<SampleResult> eager = decode_trial(num_seqs);
    if (!std::ranges::equal(replayed, eager, same)) {
      if (!std::ranges::equal(eager, decode_trial(num_seqs), same)) {
        fail(
            "the same decode step of {} gave different results from run to run on {}, so a kernel "
            "or the device is at fault. Please report this, with the output of nybble selftest; "
            "--enforce-eager starts without this check",
            num_seqs == 1 ? "one sequence" : format_text("{} sequences", num_seqs),
            backend_.device().name);
      }
      log_warning(
          "a decode step gave other results from its graph than kernel by kernel, so graphs are "
          "off, as with --enforce-eager; another version of the driver may mend that");
      return;
    }
    graphs_ = std::move(graphs);
  }
  if (backend_.device().driver == "HIP 7.2") {
    log_warning(
        "ROCm 7.2.0 to 7.2.3 are reported to corrupt graph replays. These graphs passed their "
        "check; if the output is garbled all the same, use --enforce-eager or another ROCm");
  }
}

}  // namespace nybble

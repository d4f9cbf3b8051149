#include "engine/worker/executor.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/log.h"

namespace nybble {

Executor::Executor(Backend& backend, ResidentModel& model, const ModelSpec& spec, const Plan& plan)
    : backend_(backend),
      plan_(plan.memory),
      vocab_(spec.info().vocab),
      draft_vocab_(spec.draft_vocab()),
      mtp_(spec.method() == Speculation::mtp),
      buffers_(model.buffers().step),
      cache_(model.buffers().cache),
      model_(model.executable()) {
  if (model.cache_layout().groups.size() > 1)
    fail("layers with different windows are not supported");
  for (const int rows : warm_up_rows(spec.needs(), plan.selections, backend.device(), plan_)) {
    warm_up(rows);
  }
  capturing_ = true;
  for (const int rows : plan_.graph_sizes) capturing_ = capturing_ && capture_step(rows, false);
  for (const int rows : plan_.verified_sizes) capturing_ = capturing_ && capture_step(rows, true);
  capturing_ = false;
  if (!graphs_.empty()) check_graphs();
  // A driver may set up its copies on first use, too.
  copy({{{CacheCopy::Of::block, 0, plan_.kv_blocks}}});
  if (const int last = plan_.max_num_seqs + plan_.snapshots() - 1; last > 0) {
    for (const int slot : {1, last}) {
      copy({{{CacheCopy::Of::state, 0, slot}}});
      copy({{{CacheCopy::Of::state, slot, 0}}});
    }
  }
  backend_.synchronize();
}

int Executor::graph_count() const {
  return graphs_.empty() ? 0 : static_cast<int>(plan_.graph_sizes.size());
}

bool Executor::has_graph_for(const StepInputs& inputs) const {
  return inputs.is_pure_decode() &&
         graphs_.contains({Piece::step, inputs.verifies(), graph_rows(inputs)});
}

// The graph of a step that verifies has a span for every two rows.
int Executor::graph_rows(const StepInputs& inputs) const {
  if (!inputs.verifies()) return padded_to(plan_.graph_sizes, inputs.rows());
  return padded_to(plan_.verified_sizes, std::max(inputs.rows(), 2 * inputs.decoding_count()));
}

void Executor::settle(std::span<const VerifiedSpan> sequences) {
  if (sequences.empty() || plan_.bytes.state == 0) return;
  backend_.upload(buffers_.inputs, sequences.data(), sequences.size_bytes());
  model_.commit({.verified = reinterpret_cast<const VerifiedSpan*>(buffers_.inputs),
                 .verified_count = static_cast<int>(sequences.size())});
}

void Executor::copy(std::span<const CacheCopy> copies) const { cache_.copy(backend_, copies); }

void Executor::launch(StepInputs& inputs) {
  results_.resize(inputs.logit_rows());
  drafting_ = inputs.drafting;
  sequences_ = inputs.decoding_count();
  replayed_ = has_graph_for(inputs);
  if (!replayed_) {
    launched_ = upload(inputs);
    model_.run(Stage::decoder, launched_.step);
    return;
  }
  const int rows = graph_rows(inputs);
  pad(inputs, rows);
  launched_ = upload(inputs);
  graphs_.at({Piece::step, inputs.verifies(), rows})->replay();
}

// A graph samples without masks, so that the host can make them while the device works. Its logits
// are one slice, and are still there.
StepResults Executor::finish(std::span<const uint32_t> masks) {
  if (std::ssize(masks) > plan_.max_spans() * mask_words(vocab_))
    throw std::logic_error("a step has too many masks");
  if (!masks.empty()) backend_.upload(buffers_.masks, masks.data(), masks.size_bytes());
  if (!replayed_) {
    choose_tokens(launched_, buffers_.masks);
  } else if (!masks.empty()) {
    sample(launched_, 0, launched_.logit_rows, buffers_.masks);
    accept(launched_);
  }
  draft(launched_, drafting_, replayed_ ? padded_to(plan_.graph_sizes, sequences_) : sequences_);

  const size_t result_bytes = results_.size() * sizeof(SampleResult);
  verdicts_.resize(mtp_ || launched_.step.verifies() ? sequences_ : 0);
  if (results_.empty()) {
    backend_.synchronize();
  } else if (verdicts_.empty()) {
    backend_.download(results_.data(), buffers_.results, result_bytes);
  } else {
    const size_t gap = round_up(plan_.draft_rows() * sizeof(AcceptResult), kBufferAlignment);
    image_.resize(gap + result_bytes);
    backend_.download(image_.data(), buffers_.accept_results, image_.size());
    std::memcpy(verdicts_.data(), image_.data(), verdicts_.size() * sizeof(AcceptResult));
    std::memcpy(results_.data(), &image_[gap], result_bytes);
  }
  return {results_, verdicts_};
}

// The drafter's graphs serve steps of any size, and so need the page tables at one place.
DeviceStep Executor::upload(StepInputs& inputs) {
  const size_t tables =
      mtp_ ? step_arrays_bytes(std::max(plan_.verified_rows, plan_.draft_rows())) : 0;
  const DeviceStep step = inputs.pack(buffers_.inputs, {plan_.verified_rows > 0, tables}, image_);
  if (image_.size() > buffers_.input_bytes || inputs.rows() > plan_.max_num_batched_tokens) {
    throw std::logic_error("a step is larger than the memory plan allows");
  }
  backend_.upload(buffers_.inputs, image_.data(), image_.size());
  return step;
}

void Executor::run(const DeviceStep& step, Executable::Blocks blocks) const {
  model_.run(Stage::decoder, step.step, blocks);
  choose_tokens(step, nullptr);
}

void Executor::run_head(Stage head, const int32_t* gather, int rows) const {
  model_.run(head, {.num_tokens = rows, .gather = gather, .logits = buffers_.logits});
}

void Executor::choose_tokens(const DeviceStep& step, const uint32_t* masks) const {
  for (int first = 0; first < step.logit_rows; first += plan_.logit_rows) {
    const int rows = std::min(plan_.logit_rows, step.logit_rows - first);
    run_head(Stage::head, step.gather + first, rows);
    sample(step, first, rows, masks);
  }
  accept(step);
}

void Executor::sample(const DeviceStep& step, int first, int rows, const uint32_t* masks) const {
  model_.launch(
      rows, SampleArgs{buffers_.logits, logits_stride(vocab_), rows, vocab_, step.settings + first,
                       step.edits, buffers_.results + first, masks});
}

void Executor::accept(const DeviceStep& step) const {
  if (step.logit_rows == 0 || (!mtp_ && !step.step.verifies())) return;
  model_.launch(step.logit_rows, AcceptArgs{step.decoding, step.decoding_count, step.step.tokens,
                                            step.step.positions, step.logit_rows, step.gather,
                                            step.settings, buffers_.results, step.next_tokens,
                                            buffers_.accept_results, buffers_.drafts});
}

// The first pass takes every row of the step, since only the device knows which was accepted last.
void Executor::draft(const DeviceStep& step, Drafting drafting, int sequences) {
  if (!mtp_) return;
  Step own = step.step;
  own.tokens = step.next_tokens;
  const Step next{.num_tokens = sequences,
                  .tokens = buffers_.drafts.tokens,
                  .positions = buffers_.drafts.positions,
                  .groups = {{{buffers_.drafts.slot_mapping, own.groups[0].block_tables}}},
                  .decodes = {buffers_.drafts.spans, nullptr, sequences, 0, sequences, 1},
                  .gather = buffers_.drafts.input_rows};
  play({Piece::draft_cache, own.verifies(), own.num_tokens}, [&] {
    model_.run(Stage::draft_first_input, own);
    model_.run(Stage::draft_cache, own);
  });
  for (int pass = 0; pass < drafting.passes; ++pass) {
    if (pass == 0) {
      play({Piece::first_pass, own.verifies(), own.num_tokens},
           [&] { model_.run(Stage::draft_layer, own); });
    } else {
      play({Piece::next_pass, false, sequences}, [&] {
        model_.run(Stage::draft_next_input, next);
        model_.run(Stage::draft_cache, next);
        model_.run(Stage::draft_layer, next);
      });
    }
    const bool whole = drafting.whole_vocabulary;
    play({whole ? Piece::whole_pick : Piece::short_pick, false, sequences},
         [&] { pick(step, sequences, whole ? vocab_ : draft_vocab_); });
  }
}

// A draft is sampled with the noise that will meet the model's own logits, so the two agree as
// often as their distributions allow.
void Executor::pick(const DeviceStep& step, int sequences, int vocab) const {
  const int stride = logits_stride(vocab_);
  run_head(vocab == draft_vocab_ ? Stage::draft_head : Stage::draft_full_head,
           buffers_.drafts.output_rows, sequences);
  model_.launch(sequences,
                SampleArgs{buffers_.logits, stride, sequences, vocab, buffers_.drafts.settings,
                           step.edits, buffers_.draft_results});
  model_.launch(sequences, AdvanceArgs{step.decoding, sequences, step.step.groups[0].block_tables,
                                       plan_.kv_blocks * kKvBlockTokens, buffers_.draft_results,
                                       buffers_.accept_results, buffers_.drafts});
}

void Executor::play(const GraphKey& key, const std::function<void()>& work) {
  const auto graph = replayed_ ? graphs_.find(key) : graphs_.end();
  if (graph != graphs_.end()) return graph->second->replay();
  backend_.barrier();
  work();
  if (capturing_) graphs_[key] = backend_.capture(work);
}

// Padding rows all write to the spare page and slot, and read nothing older.
void Executor::pad(StepInputs& inputs, int rows) const {
  const Token token = 0;
  const int32_t spare_page = plan_.kv_blocks;
  while (inputs.rows() < rows) {
    inputs.add_sequence({&token, 1}, 0, plan_.allocated_slots - 1, {&spare_page, 1});
    inputs.add_logit_row(0, {});
  }
  if (inputs.verifies()) {
    inputs.pad_spans(padded_to(plan_.graph_sizes, std::min(rows / 2, plan_.max_num_seqs)));
  } else {
    inputs.pad_spans(mtp_ && rows <= plan_.draft_rows() ? rows : 0);
  }
}

// No request is running yet, so the sequences may use any slot and may share their pages.
void Executor::warm_up(int rows) {
  const int longest = std::min(rows, plan_.max_model_len);
  const std::vector<Token> tokens(longest, 0);
  std::vector<int32_t> pages(ceil_div(longest, kKvBlockTokens));
  std::iota(pages.begin(), pages.end(), 0);

  StepInputs inputs;
  for (int slot = 0; inputs.rows() < rows; ++slot) {
    const int shortest = (rows - 1) % longest + 1;
    const int length = slot == 0 ? shortest : longest;
    inputs.add_sequence(std::span(tokens).first(length), 0, slot, pages);
    for (int row = 0; row < length && inputs.logit_rows() < plan_.logit_rows; ++row) {
      inputs.add_logit_row(row, {});
    }
  }
  const DeviceStep step = upload(inputs);
  model_.watch_kernels(true);
  run(step, Executable::Blocks::distinct);
  draft(step, {}, 0);
  // Without graphs, nothing else would have run the drafter's other kernels at this size.
  if (mtp_ && rows <= plan_.verified_rows) {
    model_.run(Stage::draft_layer, step.step);
    run_head(Stage::draft_head, step.gather, rows);
  }
  model_.watch_kernels(false);
}

// Captures a step and every piece that may follow it. False on a device that has no graphs.
bool Executor::capture_step(int rows, bool verifies) {
  StepInputs inputs;
  const VerifiedSpan idle{};
  if (verifies) inputs.verify({&idle, 1});
  pad(inputs, rows);
  const DeviceStep step = upload(inputs);
  // A launcher may set itself up on first use, which a capture must not see.
  model_.watch_kernels(true);
  run(step, Executable::Blocks::distinct);
  model_.watch_kernels(false);
  std::unique_ptr<CapturedGraph> graph =
      backend_.capture([&] { run(step, Executable::Blocks::all); });
  if (graph == nullptr) return false;
  graph->replay();  // The first replay moves the graph to the device.
  graphs_[{Piece::step, verifies, rows}] = std::move(graph);

  replayed_ = true;
  const int sequences = step.decoding_count;
  for (const bool whole_vocabulary : {false, true}) {
    // The first use of a piece captures it, and the second is its first replay.
    for (int use = 0; use < 2; ++use) {
      accept(step);
      draft(step, {sequences > 0 ? 2 : 0, whole_vocabulary}, sequences);
    }
  }
  return true;
}

// Two decode steps of that many new sequences, each with a slot and a page of its own.
std::vector<SampleResult> Executor::decode_trial(int rows) {
  std::vector<SampleResult> results;
  for (int context_len = 0; context_len < std::min(2, plan_.max_model_len); ++context_len) {
    StepInputs inputs;
    for (int slot = 0; slot < rows; ++slot) {
      const int32_t page = slot;
      const auto token = static_cast<Token>(mix_bits(page, context_len) % vocab_);
      inputs.add_sequence({&token, 1}, context_len, slot, {&page, 1});
      inputs.add_logit_row(0, {.top_count = 0});
    }
    launch(inputs);
    const std::span<const SampleResult> samples = finish({}).samples;
    results.insert(results.end(), samples.begin(), samples.end());
  }
  return results;
}

// A graph launches the same kernels on the same numbers, so it must give the same bits. Some
// drivers have been reported to replay graphs wrongly, in some processes only.
void Executor::check_graphs() {
  const auto same = [](const SampleResult& a, const SampleResult& b) {
    return a.token == b.token && (a.token < 0 || a.logprob == b.logprob);
  };
  const int most =
      *std::prev(std::ranges::upper_bound(plan_.graph_sizes, std::min(8, plan_.kv_blocks)));
  for (const int rows : std::set{1, most}) {
    const std::vector<SampleResult> replayed = decode_trial(rows);
    auto graphs = std::exchange(graphs_, {});
    const std::vector<SampleResult> eager = decode_trial(rows);
    if (!std::ranges::equal(replayed, eager, same)) {
      if (!std::ranges::equal(eager, decode_trial(rows), same)) {
        fail(
            "the same decode step of {} gave different results from run to run on {}, so a kernel "
            "or the device is at fault. Please report this, with the output of nybble selftest; "
            "--enforce-eager starts without this check",
            rows == 1 ? "one sequence" : format_text("{} sequences", rows), backend_.device().name);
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

#include "engine/worker/worker.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace nybble {
namespace {

// Returns where the items will lie once `packed` is uploaded to `device`.
template <class T>
const T* pack(const std::vector<T>& items, std::vector<std::byte>& packed, std::byte* device) {
  const size_t offset = round_up(packed.size(), kBufferAlignment);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
  packed.resize(offset);
  packed.insert(packed.end(), bytes.begin(), bytes.end());
  return reinterpret_cast<const T*>(device + offset);
}

// In a download, after the largest results.
size_t counts_offset(const StepBuffers& buffers) {
  return round_up(buffers.results_bytes, kBufferAlignment);
}

// Before and after the step's snapshot, if it has one.
std::vector<SequenceSpan> parts_of_chunk(const StepPlan& plan) {
  if (plan.snapshot_slot < 0) return {};
  const StepSpan& chunk = plan.spans.back();
  const int before = plan.snapshot_tokens;
  return {{chunk.first_token, before, chunk.context_len, chunk.slot},
          {chunk.first_token + before, chunk.query_len - before, chunk.context_len + before,
           chunk.slot}};
}

std::vector<SequenceSpan> with_tables(std::vector<SequenceSpan> spans, const Slots& slots) {
  for (SequenceSpan& span : spans) span.table_offset = span.state_index * slots.max_blocks;
  return spans;
}

// `uploaded` is where they lie on the device.
Batch image_batch(const std::vector<SequenceSpan>& spans, const SequenceSpan* uploaded) {
  Batch batch{.sequences = uploaded, .count = static_cast<int>(spans.size())};
  for (const SequenceSpan& span : spans) {
    batch.num_tokens += span.query_len;
    batch.max_query_len = std::max(batch.max_query_len, span.query_len);
  }
  return batch;
}

}  // namespace

Worker::Worker(Backend& backend, Executable& model, const CacheStorage& cache,
               const Drafter* drafter, const ImageEncoder* encoder, const Limits& limits,
               const StepBuffers& buffers)
    : backend_(backend),
      model_(model),
      cache_(cache),
      drafter_(drafter),
      encoder_(encoder),
      limits_(limits),
      buffers_(buffers),
      decoder_done_(backend.make_event()) {
  for (Download& download : downloads_) {
    download = {backend.allocate_on_host(counts_offset(buffers) + sizeof(ExpertCounts)),
                backend.make_event()};
  }
  const Slots& slots = buffers.slots;
  for (int group = 0; group < slots.num_groups; ++group) {
    const int32_t padding_block = limits.kv_blocks * cache.split_of(group);
    backend.upload(slots.block_table(group, slots.count - 1), &padding_block, sizeof padding_block);
  }
}

// A graph that verifies has room for one sequence in every two tokens.
Worker::Graphs::const_iterator Worker::graph_for(const StepPlan& plan) const {
  if (plan.num_decodes < std::ssize(plan.spans)) return graphs_.end();
  if (!plan.verifies) return graphs_.find({false, padded_to(limits_.graph_sizes, plan.num_tokens)});
  const int num_tokens = std::max(plan.num_tokens, 2 * plan.num_decodes);
  return graphs_.find({true, padded_to(limits_.verified_sizes, num_tokens)});
}

Ticket Worker::submit(const StepPlan& plan) {
  if (submitted_ - collected_ == downloads_.size())
    throw std::logic_error("a third step in flight");
  const ProfiledRange range(backend_, has_graph_for(plan) ? "submit a graph" : "submit a step");
  if (const auto graph = graph_for(plan); graph != graphs_.end()) {
    prepare(plan, graph->first.num_tokens);
    graph->second->replay();
  } else {
    const std::vector<ImageRows> image_rows =
        plan.images.empty() ? std::vector<ImageRows>() : encoder_->encode(plan.images);
    prepare(plan, std::nullopt);
    // A drafter meets an image only in the decoder's hidden states.
    Step step = last_.step;
    step.image_rows = image_rows;
    model_.run(Stage::decoder, step, blocks_);
  }
  decoder_done_->record();
  replayed_ = has_graph_for(plan);
  if (plan.num_logits > 0) compute_logits(0);
  const Ticket ticket{submitted_++};
  if (plan.num_masks == 0) finish();
  return ticket;
}

void Worker::submit_masks(std::span<const uint32_t> masks) {
  backend_.upload(buffers_.masks, masks.data(), masks.size_bytes());
  finish();
}

void Worker::wait_for_decoder() {
  if (!replayed_) return decoder_done_->wait();
  while (std::chrono::steady_clock::now() < timer_.due() && !decoder_done_->has_passed())
    std::this_thread::yield();
}

StepResults Worker::collect(Ticket ticket) {
  if (ticket != Ticket{collected_}) throw std::logic_error("a step is collected out of order");
  const ProfiledRange range(backend_, "collect");
  const Download& download = downloads_[collected_++ % downloads_.size()];
  download.done->wait();
  timer_.step_ended(std::chrono::steady_clock::now());
  return download.results;
}

void Worker::upload(const PenaltyTable& table) {
  const PenaltyTables& tables = buffers_.slots.penalties;
  std::vector<uint32_t> words(tables.stride);
  for (const auto& [token, word] : table.words) words[token] = word;
  backend_.upload(tables.words_of(table.slot), words.data(), std::span(words).size_bytes());
  backend_.upload(tables.biases_of(table.slot), table.biases.data(),
                  std::span(table.biases).size_bytes());
}

const std::vector<int32_t>& Worker::with_device_blocks(const StepPlan& plan) {
  bool is_copied = false;
  for (int group = 0; group < buffers_.slots.num_groups; ++group) {
    const int split = cache_.split_of(group);
    if (split == 1) continue;
    if (!std::exchange(is_copied, true)) split_data_ = plan.data;
    for (const StepSpan& span : plan.spans) {
      const int first = span.blocks_at + group * span.num_blocks;
      for (int at = first; at < first + span.num_blocks; ++at)
        split_data_[at] = plan.data[at] * split;
    }
  }
  return is_copied ? split_data_ : plan.data;
}

void Worker::prepare(const StepPlan& plan, std::optional<int> graph_tokens) {
  for (const PenaltyTable& table : plan.penalties) upload(table);
  packed_.clear();
  const int num_commits = static_cast<int>(plan.commits.size());
  const PrepareArgs commits{.spans = pack(plan.commits, packed_, buffers_.plan),
                            .num_spans = num_commits,
                            .num_decodes = num_commits,
                            .slots = buffers_.slots,
                            .step = buffers_.step};
  PrepareArgs args{.spans = pack(plan.spans, packed_, buffers_.plan),
                   .num_spans = static_cast<int>(plan.spans.size()),
                   .num_decodes = plan.num_decodes,
                   .new_settings = pack(plan.settings, packed_, buffers_.plan),
                   .data = pack(with_device_blocks(plan), packed_, buffers_.plan),
                   .num_tokens = plan.num_tokens,
                   .padded_tokens = graph_tokens.value_or(plan.num_tokens),
                   .padded_decodes = plan.num_decodes,
                   .slots = buffers_.slots,
                   .step = buffers_.step};
  const SequenceSpan* parts = pack(parts_of_chunk(plan), packed_, buffers_.plan);
  const SequenceSpan* images =
      pack(with_tables(plan.whole_images, buffers_.slots), packed_, buffers_.plan);
  if (graph_tokens && plan.verifies) {
    args.padded_decodes =
        padded_to(limits_.graph_sizes, std::min(*graph_tokens / 2, limits_.max_num_seqs));
  }
  if (packed_.size() > buffers_.plan_bytes || plan.num_tokens > limits_.max_num_batched_tokens) {
    throw std::logic_error("a step is larger than the memory plan allows");
  }
  backend_.upload(buffers_.plan, packed_.data(), packed_.size());

  if (num_commits > 0) {
    model_.launch(num_commits, commits);
    backend_.barrier();
    model_.commit({.verified = buffers_.step.verified, .verified_count = num_commits});
  }
  cache_.copy(backend_, plan.copies);
  if (plan.spans.empty() && !graph_tokens) return;
  model_.launch(std::max(args.num_spans, 1), args);
  backend_.barrier();
  last_ = {describe(plan, args), args, plan.num_logits, plan.drafting};
  last_.step.images = image_batch(plan.whole_images, images);
  if (plan.snapshot_slot < 0) return;

  const StepSpan& chunk = plan.spans.back();
  const int before = plan.snapshot_tokens;
  const int after = chunk.query_len - before;
  snapshot_ = {.device_slot = cache_.is_on_host(plan.snapshot_slot)
                                  ? std::nullopt
                                  : std::optional(plan.snapshot_slot),
               .before = {parts, nullptr, 1, chunk.first_token, before, before},
               .after = {parts + 1, nullptr, 1, chunk.first_token + before, after, after},
               .save = [this, from = chunk.slot, to = plan.snapshot_slot](int layer) {
                 cache_.copy_state(backend_, layer, from, to);
               }};
  last_.step.snapshot = &snapshot_;
}

Step Worker::describe(const StepPlan& plan, const PrepareArgs& args) const {
  const StepArrays& arrays = buffers_.step;
  Batch prefills{.sequences = arrays.prefills};
  for (const StepSpan& span : std::span(plan.spans).subspan(plan.num_decodes)) {
    ++prefills.count;
    prefills.num_tokens += span.query_len;
    prefills.max_query_len = std::max(prefills.max_query_len, span.query_len);
    const int end =
        span.context_len == kOnDevice ? span.capacity : span.context_len + span.query_len;
    prefills.max_context = std::max(prefills.max_context, end);
  }
  const int decode_tokens = prefills.first_token = args.padded_tokens - prefills.num_tokens;
  Step step{.num_tokens = args.padded_tokens,
            .tokens = arrays.tokens,
            .positions = arrays.positions,
            .rotary_positions = arrays.rotary_positions,
            .decodes = {.sequences = arrays.decodes,
                        .count = decode_tokens,
                        .num_tokens = decode_tokens,
                        .max_query_len = 1,
                        .has_drafts = plan.verifies,
                        .max_context = buffers_.slots.max_blocks * kKvBlockTokens},
            .prefills = prefills,
            .verified = arrays.verified,
            .verified_count = plan.verifies ? args.padded_decodes : 0,
            .logits = buffers_.logits};
  for (int group = 0; group < buffers_.slots.num_groups; ++group) {
    step.groups[group] = {.slot_mapping = arrays.slot_mappings + int64_t{group} * arrays.stride,
                          .block_tables = buffers_.slots.block_table(group, 0)};
  }
  return step;
}

// One slice of them.
void Worker::compute_logits(int first) {
  Step slice = last_.step;
  slice.num_tokens = std::min(limits_.logits_per_slice, last_.num_logits - first);
  slice.gather = buffers_.step.logit_tokens + first;
  model_.run(Stage::head, slice);
}

void Worker::finish() {
  const ProfiledRange range(backend_, "sample and draft");
  const int num_spans = last_.args.num_spans;
  const size_t samples_at = round_up(num_spans * sizeof(AcceptResult), kBufferAlignment);
  auto* samples = reinterpret_cast<SampleResult*>(buffers_.results + samples_at);
  for (int first = 0; first < last_.num_logits; first += limits_.logits_per_slice) {
    if (first > 0) compute_logits(first);
    const int num_tokens = std::min(limits_.logits_per_slice, last_.num_logits - first);
    model_.launch(num_tokens, SampleArgs{.logits = buffers_.logits,
                                         .stride = logits_stride(buffers_.vocab),
                                         .num_tokens = num_tokens,
                                         .vocab = buffers_.vocab,
                                         .settings = buffers_.step.settings + first,
                                         .results = samples + first,
                                         .masks = buffers_.masks,
                                         .penalties = buffers_.slots.penalties});
  }
  const AcceptArgs accept{.spans = last_.args.spans,
                          .num_spans = num_spans,
                          .num_drafting = last_.drafting.num_spans,
                          .samples = samples,
                          .slots = buffers_.slots,
                          .step = buffers_.step,
                          .results = reinterpret_cast<AcceptResult*>(buffers_.results)};
  if (last_.num_logits > 0) model_.launch(num_spans, accept);
  if (drafter_ != nullptr) {
    drafter_->propose({last_.step, last_.drafting, accept, buffers_.draft_samples});
  }

  Download& download = downloads_[(submitted_ - 1) % downloads_.size()];
  const std::byte* host = download.memory.get();
  backend_.copy(download.memory.get(), buffers_.results,
                samples_at + last_.num_logits * sizeof(SampleResult));
  ExpertCounts* counts = nullptr;
  if (model_.expert_counts() != nullptr) {
    counts = reinterpret_cast<ExpertCounts*>(download.memory.get() + counts_offset(buffers_));
    backend_.copy(counts, model_.expert_counts(), sizeof *counts);
  }
  download.done->record();
  download.results = {
      {reinterpret_cast<const AcceptResult*>(host), size_t{1} * num_spans},
      {reinterpret_cast<const SampleResult*>(host + samples_at), size_t{1} * last_.num_logits},
      counts};
}

}  // namespace nybble

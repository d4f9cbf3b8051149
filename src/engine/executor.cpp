#include "engine/executor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace nybble {

Executor::Executor(Backend& backend, const Blueprint& blueprint, Decoder decoder, const Plan& plan)
    : backend_(backend),
      plan_(plan.memory),
      vocab_(blueprint.needs().vocab),
      memory_(backend.allocate(plan_.bytes.arena())),
      arena_(memory_.get(), plan_.bytes.arena()),
      device_inputs_(arena_.take(plan_.bytes.step_inputs)),
      device_masks_(reinterpret_cast<uint32_t*>(arena_.take(plan_.bytes.masks))),
      device_results_(reinterpret_cast<SampleResult*>(arena_.take(plan_.bytes.results))),
      logits_(reinterpret_cast<float*>(arena_.take(plan_.bytes.logits))),
      decoder_(std::move(decoder)),
      model_(blueprint, plan.selections, plan_, backend, arena_) {
  if (arena_.left() != 0) throw std::logic_error("the memory plan has a buffer that nothing uses");
  for (const int rows : warm_up_rows(blueprint.needs(), plan.selections, backend.device(), plan_)) {
    warm_up(rows);
  }
  capture_graphs();
  // A driver may set up its copies on first use, too.
  model_.copy_page(backend_, 0, plan_.pages);
  if (plan_.allocated_slots > 1) model_.copy_state(backend_, 0, 1);
  backend_.synchronize();
}

bool Executor::has_graph_for(const StepInputs& inputs) const {
  return inputs.is_pure_decode() && graphs_.lower_bound(inputs.rows()) != graphs_.end();
}

void Executor::copy(std::span<const DeviceCopy> copies) const {
  for (const auto& [kind, from, to] : copies) {
    if (kind == DeviceCopy::Of::page) {
      model_.copy_page(backend_, from, to);
    } else {
      model_.copy_state(backend_, from, to);
    }
  }
}

void Executor::launch(StepInputs& inputs) {
  results_.resize(inputs.logit_rows());
  replayed_ = has_graph_for(inputs);
  if (!replayed_) {
    launched_ = upload(inputs);
    decoder_.forward(model_, launched_.step);
    return;
  }
  const auto& [rows, graph] = *graphs_.lower_bound(inputs.rows());
  pad(inputs, rows);
  launched_ = upload(inputs);
  graph->replay();
}

// A graph samples without masks, so that the host can make them while the device works. Its logits
// are one slice, and are still there.
std::span<const SampleResult> Executor::finish(std::span<const uint32_t> masks) {
  if (masks.size_bytes() > plan_.bytes.masks) throw std::logic_error("a step has too many masks");
  if (!masks.empty()) backend_.upload(device_masks_, masks.data(), masks.size_bytes());
  if (!replayed_) {
    choose_tokens(launched_, device_masks_);
  } else if (!masks.empty()) {
    sample(launched_, 0, launched_.logit_rows, device_masks_);
  }
  if (results_.empty()) {
    backend_.synchronize();
  } else {
    backend_.download(results_.data(), device_results_, results_.size() * sizeof(SampleResult));
  }
  return results_;
}

DeviceStep Executor::upload(StepInputs& inputs) {
  const DeviceStep step = inputs.pack(device_inputs_, image_);
  if (image_.size() > plan_.bytes.step_inputs || inputs.rows() > plan_.max_num_batched_tokens) {
    throw std::logic_error("a step is larger than the memory plan allows");
  }
  backend_.upload(device_inputs_, image_.data(), image_.size());
  return step;
}

void Executor::run(const DeviceStep& step, Decoder::Blocks blocks) const {
  decoder_.forward(model_, step.step, blocks);
  choose_tokens(step, nullptr);
}

void Executor::choose_tokens(const DeviceStep& step, const uint32_t* masks) const {
  for (int first = 0; first < step.logit_rows; first += plan_.logit_rows) {
    const int rows = std::min(plan_.logit_rows, step.logit_rows - first);
    decoder_.compute_logits(model_, step.gather + first, rows, logits_, logits_stride(vocab_));
    sample(step, first, rows, masks);
  }
}

void Executor::sample(const DeviceStep& step, int first, int rows, const uint32_t* masks) const {
  decoder_.sample(model_, {logits_, logits_stride(vocab_), rows, vocab_, step.settings + first,
                           step.edits, device_results_ + first, masks});
}

// Padding rows all write the same values to the spare page and slot, and read nothing older.
void Executor::pad(StepInputs& inputs, int rows) const {
  const Token token = 0;
  const int32_t spare_page = plan_.pages;
  while (inputs.rows() < rows) {
    inputs.add_sequence({&token, 1}, 0, plan_.allocated_slots - 1, {&spare_page, 1});
    inputs.add_logit_row(0, {});
  }
}

// No request is running yet, so the sequences may use any slot and may share their pages.
void Executor::warm_up(int rows) {
  const int longest = std::min(rows, plan_.max_model_len);
  const std::vector<Token> tokens(longest, 0);
  std::vector<int32_t> pages(ceil_div(longest, kPageTokens));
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
  run(upload(inputs), Decoder::Blocks::distinct);
}

void Executor::capture_graphs() {
  for (const int rows : plan_.graph_sizes) {
    StepInputs inputs;
    pad(inputs, rows);
    const DeviceStep step = upload(inputs);
    // A launcher may set itself up on first use, which a capture must not see.
    run(step, Decoder::Blocks::distinct);
    std::unique_ptr<Graph> graph = backend_.capture([&] { run(step, Decoder::Blocks::all); });
    if (graph == nullptr) return;
    graph->replay();  // The first replay moves the graph to the device.
    graphs_[rows] = std::move(graph);
  }
}

}  // namespace nybble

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
      device_results_(reinterpret_cast<SampleResult*>(arena_.take(plan_.bytes.results))),
      logits_(reinterpret_cast<float*>(arena_.take(plan_.bytes.logits))),
      decoder_(std::move(decoder)),
      model_(blueprint, plan.selections, plan_, backend, arena_) {
  if (arena_.left() != 0) throw std::logic_error("the memory plan has a buffer that nothing uses");
  for (const int rows : warm_up_rows(blueprint.needs(), plan.selections, backend.device(), plan_)) {
    warm_up(rows);
  }
  capture_graphs();
  backend_.synchronize();
}

bool Executor::has_graph_for(const StepInputs& inputs) const {
  return inputs.is_pure_decode() && graphs_.lower_bound(inputs.rows()) != graphs_.end();
}

void Executor::launch(StepInputs& inputs) {
  results_.resize(inputs.logit_rows());
  if (!has_graph_for(inputs)) {
    run(upload(inputs), Decoder::Blocks::all);
    return;
  }
  const auto& [rows, graph] = *graphs_.lower_bound(inputs.rows());
  pad(inputs, rows);
  upload(inputs);
  graph->replay();
}

std::span<const SampleResult> Executor::results() {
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
  for (int first = 0; first < step.logit_rows; first += plan_.logit_rows) {
    const int rows = std::min(plan_.logit_rows, step.logit_rows - first);
    decoder_.sample(model_, step.gather + first,
                    {logits_, logits_stride(vocab_), rows, vocab_, step.settings + first,
                     step.edits, device_results_ + first});
  }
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

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "kernels/selftest/cases.h"
#include "ops/ops.h"

namespace nybble::conformance {
namespace {

template <class T>
Buffer& add_poisoned(Trial& trial, std::string name, int count) {
  return trial.buffers.emplace_back(std::move(name), Type::bytes, count, sizeof(T));
}

// Every buffer must end as the reference leaves it, but for the padding of SampleSettings.
template <class Args>
void expect_as(void (*reference)(const Args&), Trial& trial, const Buffer& settings) {
  std::map<const Buffer*, std::vector<uint8_t>> after;
  Addresses addresses;
  for (const Buffer& buffer : trial.buffers) {
    after[&buffer].assign(buffer.bytes().begin(), buffer.bytes().end());
    addresses.of_buffer[&buffer] = after[&buffer].data();
  }
  reference(std::get<Args>(trial.args(addresses)));
  for (Buffer& buffer : trial.buffers) {
    const std::vector<uint8_t>& bytes = after[&buffer];
    for (size_t i = 0; i < bytes.size(); ++i) {
      const size_t column = i % buffer.stride();
      if (&buffer == &settings && column >= offsetof(SampleSettings, mask) + sizeof(int32_t)) {
        buffer.allow_anything(i / buffer.stride(), column);
      } else if (bytes[i] != buffer.bytes()[i]) {
        buffer.expect_exactly(i / buffer.stride(), column, bytes[i]);
      }
    }
  }
}

std::vector<int32_t> random_below(int limit, int count, Random& random) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = random.below(limit);
  return values;
}

struct StagedDrafts {
  StagedDrafts(int count, Trial& trial, Random& random)
      : tokens(add_poisoned<Token>(trial, "draft tokens", count)),
        positions(
            trial.add_array("draft positions", random_below(3 * kKvBlockTokens, count, random))),
        slots(add_poisoned<int32_t>(trial, "cache_slots", count)),
        spans(add_poisoned<SequenceSpan>(trial, "spans", count)),
        inputs(add_poisoned<int32_t>(trial, "input_rows", count)),
        outputs(trial.add_array("output_rows", random_below(500, count, random))),
        settings(add_poisoned<SampleSettings>(trial, "draft settings", count)) {}

  DraftRows operator()(const Addresses& at) const {
    return {at(tokens), at(positions), at(slots), at(spans), at(inputs), at(outputs), at(settings)};
  }

  Buffer &tokens, &positions, &slots, &spans, &inputs, &outputs, &settings;
};

// With no sequences, only some rows have logits, as in a prompt.
void prepare_accept(int count, Trial& trial, Random& random, const Precision& /*precision*/) {
  std::vector<DecodingSpan> spans;
  int num_tokens = 0;
  for (int s = 0; s < count; ++s) {
    spans.push_back({random.bits(), num_tokens, kMaxDrafts + 1 - s % (kMaxDrafts + 1), 0, 1});
    num_tokens += spans.back().query_len;
  }
  const int logit_rows = count > 0 ? num_tokens : 300;
  std::vector<int32_t> gather = random.permutation(count > 0 ? num_tokens : num_tokens = 700);
  if (count > 0) std::ranges::sort(gather);
  const std::vector<Token> tokens = random_below(1000, num_tokens + 1, random);
  std::vector<SampleSettings> settings;
  std::vector<SampleResult> results;
  for (int row = 0; row < logit_rows; ++row) {
    settings.push_back(
        {random.bits(), random.uniform(0, 2), 0.9F, 0.1F, row, 3, -1, 2 * row, 2, row});
    results.push_back({random.below(5) > 0 ? tokens[row + 1] : random.below(3) - 1});
  }
  Buffer& sequences = trial.add_array("sequences", spans);
  Buffer& step_tokens = trial.add_array("tokens", tokens);
  Buffer& positions = trial.add_array("positions", random_below(1 << 20, num_tokens, random));
  Buffer& gathered = trial.add_array("gather", gather);
  Buffer& step_settings = trial.add_array("settings", settings);
  Buffer& samples = trial.add_array("results", results);
  Buffer& next = add_poisoned<Token>(trial, "next_tokens", num_tokens);
  Buffer& accept_results = add_poisoned<AcceptResult>(trial, "verdicts", count + 1);
  const StagedDrafts drafts(count + 1, trial, random);
  trial.args = [&, drafts, count, logit_rows](const Addresses& at) {
    return AcceptArgs{at(sequences),      count,       at(step_tokens),
                      at(positions),      logit_rows,  at(gathered),
                      at(step_settings),  at(samples), at(next),
                      at(accept_results), drafts(at)};
  };
  expect_as(reference::accept_drafts, trial, drafts.settings);
}

void prepare_advance(int count, Trial& trial, Random& random, const Precision& /*precision*/) {
  constexpr int kPagesEach = 3;
  std::vector<DecodingSpan> spans;
  std::vector<AcceptResult> old_verdicts;
  std::vector<SampleResult> results;
  for (int s = 0; s < count; ++s) {
    const int room =
        s % 3 == 1 ? 1 + random.below(2 * kKvBlockTokens) : kPagesEach * kKvBlockTokens;
    spans.push_back({random.bits(), 0, 1, (count - 1 - s) * kPagesEach, room});
    old_verdicts.push_back({s, s % kMaxDrafts, {}});
    results.push_back({s % 5 == 4 ? -1 : random.below(1000)});
  }
  Buffer& sequences = trial.add_array("sequences", spans);
  Buffer& pages = trial.add_array("pages", random.permutation(count * kPagesEach));
  Buffer& samples = trial.add_array("results", results);
  Buffer& accept_results = trial.add_array("verdicts", old_verdicts);
  const StagedDrafts drafts(count + 1, trial, random);
  trial.args = [&, drafts, count](const Addresses& at) {
    return AdvanceArgs{at(sequences),      count,     at(pages), 1 << 20, at(samples),
                       at(accept_results), drafts(at)};
  };
  expect_as(reference::advance_drafts, trial, drafts.settings);
}

void prepare_draft_input(int width, int num_tokens, Trial& trial, Random& random,
                         const Precision& precision) {
  Buffer& embedded = trial.add_matrix("embedded", Type::f32, num_tokens, width, 8);
  Buffer& hidden = trial.add_matrix("hidden", Type::f32, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    // Some rows are so small that epsilon counts.
    embedded.set_normal(row, width, random, row % 3 == 1 ? 1e-3F : 0.02F);
    hidden.set_normal(row, width, random, row % 3 == 2 ? 1e-3F : 30);
  }
  Buffer& gather = trial.add_array("gather", random_below(num_tokens, num_tokens, random));
  Buffer& token_weight = trial.add_normal("token_weight", width, random, 0.3F, 1);
  Buffer& final_weight = trial.add_normal("final_weight", width, random, 1, 2);
  Buffer& hidden_weight = trial.add_normal("hidden_weight", width, random, 0.3F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens, 2 * width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens](const Addresses& at) {
    DraftInputArgs args{
        at(embedded),     at(hidden),        at(gather), hidden.stride(), at(token_weight),
        at(final_weight), at(hidden_weight), 1e-6F,      num_tokens,      width,
        at(out),          out.stride()};
    if (num_tokens % 2 == 0) args.gather = nullptr;
    return args;
  };
  const std::vector<double> expected = reference::draft_input(trial.on_host<DraftInputArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    out.expect(i / width / 2, i % (size_t{2} * width), expected[i],
               precision.operand * std::abs(expected[i]));
  }
}

}  // namespace

template <>
Case self_check_case(const AcceptProblem& problem, int num_tokens) {
  return {format_text("s{}", num_tokens), problem, 1, true,
          std::bind_front(prepare_accept, num_tokens)};
}

template <>
Case self_check_case(const AdvanceProblem& problem, int num_tokens) {
  return {format_text("s{}", num_tokens), problem, 1, true,
          std::bind_front(prepare_advance, num_tokens)};
}

template <>
Case self_check_case(const DraftInputProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_draft_input, problem.width, num_tokens)};
}

template <>
void add_cases<AcceptProblem>(std::vector<Case>& cases) {
  for (const int count : {0, 1, 9, 300}) cases.push_back(self_check_case(AcceptProblem{}, count));
}

template <>
void add_cases<AdvanceProblem>(std::vector<Case>& cases) {
  for (const int count : {1, 9, 300}) cases.push_back(self_check_case(AdvanceProblem{}, count));
}

template <>
void add_cases<DraftInputProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {72, 7}, {5120, 4}, {8200, 3}, {1024, 301}}) {
    cases.push_back(self_check_case(DraftInputProblem{width}, num_tokens));
  }
}

}  // namespace nybble::conformance

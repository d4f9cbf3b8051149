#include "cli/draft_bench.h"

#include <algorithm>
#include <random>
#include <thread>

#include "cli/output.h"
#include "cli/speed.h"
#include "frontend/output_queue.h"

namespace nybble::cli {
namespace {

// A drafter is only as good as the text is predictable, so prompts end in real text if they can.
constexpr const char* kText =
    "\n\nA lighthouse keeper's day followed the lamp. At dawn he put it out, drew the curtains "
    "around the lens, and wrote the weather in the log. The rest of the morning went to";

Request make_request(Pipeline& pipeline, int context, std::mt19937_64& random) {
  Request request{.params = {.temperature = 0, .ignore_eos = true}};
  const int vocab = pipeline.processor().model().vocab;
  const auto& tokenizer = pipeline.processor().model().tokenizer;
  request.prompt.resize(context);
  for (Token& token : request.prompt) token = static_cast<Token>(random() % vocab);
  if (tokenizer == nullptr) return request;
  const std::vector<Token> text = tokenizer->encode(kText, false);
  const auto count = std::min<ptrdiff_t>(std::ssize(text), context);
  std::transform(text.end() - count, text.end(), request.prompt.end() - count,
                 [&](Token token) { return token % vocab; });
  return request;
}

}  // namespace

std::optional<DecodeRun> time_decoding(Pipeline& pipeline, const DecodeLoad& load, uint64_t seed,
                                       std::optional<FixedDrafts> fixed) {
  Engine& engine = pipeline.engine();
  std::mt19937_64 random(seed);
  const DraftCounts before = engine.stats().drafts;
  engine.fix_drafts(fixed);
  OutputQueue queue;
  std::vector<RequestId> ids;
  for (int index = 0; index < load.sequences; ++index) {
    Request request = make_request(pipeline, load.context, random);
    ids.push_back(engine.submit(std::move(request), queue.handler(index)));
  }

  // The last sequence is the last to start, and each of its updates ends a step.
  std::vector<Clock::time_point> ends;
  double tokens = 0;
  while (std::ssize(ends) <= load.steps) {
    const auto arrival = queue.next();
    if (!arrival) continue;
    if (!ends.empty()) tokens += static_cast<double>(arrival->output.tokens.size());
    if (arrival->sequence + 1 == ids.size()) ends.push_back(arrival->time);
    if (arrival->output.finish != FinishReason::none) break;
  }
  for (const RequestId id : ids) engine.cancel(id);
  while (engine.unfinished_requests() > 0) std::this_thread::yield();
  if (ends.size() < 2) return std::nullopt;

  std::vector<double> steps;
  for (size_t i = 1; i < ends.size(); ++i) steps.push_back(seconds_between(ends[i - 1], ends[i]));
  const DraftCounts after = engine.stats().drafts;
  return DecodeRun{tokens / seconds_between(ends.front(), ends.back()), median(steps),
                   tokens / static_cast<double>(steps.size() * ids.size()),
                   after.drafted - before.drafted, after.accepted - before.accepted};
}

}  // namespace nybble::cli

#include "ops/speculation/speculation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble::reference {
namespace {

std::vector<double> normed(std::vector<double> x, const float* weight, double epsilon) {
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
  return x;
}

}  // namespace

std::vector<double> draft_input(const DraftInputArgs& args) {
  const auto row_at = [&](const float* matrix, size_t row) {
    return std::vector<double>(matrix + row * args.stride, matrix + row * args.stride + args.width);
  };
  std::vector<double> out;
  for (int row = 0; row < args.num_tokens; ++row) {
    const std::vector<double> hidden =
        normed(row_at(args.hidden, args.gather != nullptr ? args.gather[row] : row),
               args.final_weight, args.epsilon);
    for (const auto& half : {normed(row_at(args.embedded, row), args.token_weight, args.epsilon),
                             normed(hidden, args.hidden_weight, args.epsilon)}) {
      out.insert(out.end(), half.begin(), half.end());
    }
  }
  return out;
}

void accept_drafts(const AcceptArgs& args) {
  for (int i = 0; i < args.logit_rows; ++i) {
    args.next_tokens[args.gather[i]] = std::max(args.results[i].token, 0);
  }
  for (int s = 0; s < args.count; ++s) {
    const DecodingSpan& sequence = args.sequences[s];
    const Token* drafts = args.tokens + sequence.first_token + 1;
    const Token* rejected =
        std::mismatch(drafts, drafts + sequence.query_len - 1, args.results + sequence.first_token,
                      [](Token draft, const SampleResult& sample) { return draft == sample.token; })
            .first;
    args.accept_results[s].accepted = static_cast<int32_t>(rejected - drafts);
    args.accept_results[s].drafted = 0;
    const int last = sequence.first_token + args.accept_results[s].accepted;
    args.drafts.output_rows[s] = last;
    args.drafts.positions[s] = args.positions[last];
    SampleSettings& settings = args.drafts.settings[s] = args.settings[last];
    settings.seed = mix_bits(sequence.seed, args.positions[last] + 2);
    settings.mask = settings.top_count = -1;
  }
}

void advance_drafts(const AdvanceArgs& args) {
  const DraftRows& drafts = args.drafts;
  for (int s = 0; s < args.count; ++s) {
    const DecodingSpan& sequence = args.sequences[s];
    AcceptResult& verdict = args.accept_results[s];
    verdict.drafts[verdict.drafted++] = drafts.tokens[s] = std::max(args.results[s].token, 0);
    const int position = ++drafts.positions[s];
    drafts.spans[s] = {s, 1, std::min(position, sequence.room - 1), 0, sequence.table_offset};
    drafts.slot_mapping[s] = args.spare_slot;
    if (position < sequence.room) {
      const int32_t page = args.pages[sequence.table_offset + position / kKvBlockTokens];
      drafts.slot_mapping[s] = page * kKvBlockTokens + position % kKvBlockTokens;
    }
    drafts.input_rows[s] = drafts.output_rows[s];
    drafts.output_rows[s] = s;
    drafts.settings[s].seed = mix_bits(sequence.seed, position + 2);
  }
}

}  // namespace nybble::reference

// Drafts with the model's multi-token prediction layer, one token a draft step.
#include "device/backend.h"
#include "engine/speculation/drafter.h"
#include "graph/executable.h"

namespace nybble {
namespace {

// Its first `num_tokens` tokens, which all decode.
Step leading_decodes(Step step, int num_tokens) {
  step.num_tokens = step.decodes.count = step.decodes.num_tokens = num_tokens;
  step.prefills = {};
  return step;
}

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(const Executable& model, Backend& backend, int vocab, int draft_vocab)
      : model_(model), backend_(backend), vocab_(vocab), draft_vocab_(draft_vocab) {}

  bool drafts_on_host() const override { return false; }

  // The layer caches every token of every step. The first draft step takes all the decoding tokens,
  // since only the device knows which were accepted.
  void propose(const AcceptedStep& accepted) const override {
    const StepArrays& arrays = accepted.accepted.step;
    Step step = accepted.step;
    step.tokens = arrays.next_tokens;
    backend_.barrier();
    model_.run(Stage::draft_first_input, step);
    model_.run(Stage::draft_cache, step);
    step = leading_decodes(step, step.decodes.count);
    for (int draft = 0; draft < accepted.drafting.num_drafts; ++draft) {
      if (draft > 0) {
        step = leading_decodes(accepted.step, accepted.drafting.num_spans);
        step.gather = arrays.hidden_tokens;
        backend_.barrier();
        model_.run(Stage::draft_next_input, step);
        model_.run(Stage::draft_cache, step);
      }
      model_.run(Stage::draft_layer, step);
      sample_draft(accepted, draft);
    }
  }

  void warm_up(const Step& step) const override {
    model_.run(Stage::draft_layer, step);
    model_.run(Stage::draft_head, step);
  }

 private:
  // A draft is sampled with the noise that will meet the model's own logits, so the two agree as
  // often as their distributions allow.
  void sample_draft(const AcceptedStep& accepted, int draft) const {
    const AcceptArgs& args = accepted.accepted;
    const auto [num_spans, num_drafts, whole_vocabulary] = accepted.drafting;
    Step head = leading_decodes(accepted.step, num_spans);
    head.gather = args.step.logit_tokens;
    model_.run(whole_vocabulary ? Stage::draft_full_head : Stage::draft_head, head);
    const int vocab = whole_vocabulary ? vocab_ : draft_vocab_;
    model_.launch(num_spans, SampleArgs{.logits = head.logits,
                                        .stride = logits_stride(vocab),
                                        .num_tokens = num_spans,
                                        .vocab = vocab,
                                        .settings = args.step.settings,
                                        .results = accepted.draft_samples,
                                        .penalties = args.slots.penalties});
    model_.launch(num_spans, AdvanceArgs{.spans = args.spans,
                                         .num_spans = num_spans,
                                         .draft = draft,
                                         .samples = accepted.draft_samples,
                                         .slots = args.slots,
                                         .step = args.step,
                                         .results = args.results});
  }

  const Executable& model_;
  Backend& backend_;
  int vocab_;
  int draft_vocab_;
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_drafter(const Executable& model, Backend& backend, int vocab,
                                          int draft_vocab) {
  return std::make_unique<MtpDrafter>(model, backend, vocab, draft_vocab);
}

}  // namespace nybble

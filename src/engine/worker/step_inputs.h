// Gathers a step's inputs on the host, and packs them for one upload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "graph/step.h"
#include "ops/sampling/sampling.h"

namespace nybble {

// Where a step's inputs lie once they are uploaded.
struct DeviceStep {
  Step step;
  int logit_rows = 0;
  const int32_t* gather = nullptr;           // [logit_rows]: rows of the step
  const SampleSettings* settings = nullptr;  // [logit_rows]
  const LogitEdit* edits = nullptr;
  const DecodingSpan* decoding = nullptr;  // [decoding_count]; at the same place in every step
  int decoding_count = 0;
  Token* next_tokens = nullptr;  // [rows]: those after the rows' own, where a prompt has them
};

// What the device drafts at the end of a step, for the next one.
struct Drafting {
  int passes = 0;
  bool whole_vocabulary = false;
};

struct StepLayout {
  bool speculates = false;
  size_t tables = 0;  // the least offset of the edits and page tables
};

class StepInputs {
 public:
  void clear();

  // Sequences of one token must come first. `pages` covers at least `context_len` + those tokens.
  void add_sequence(std::span<const Token> tokens, int context_len, int state_index,
                    std::span<const int32_t> pages, Token next = 0);
  // A sequence's last token and its drafts, in a step that has only such sequences. The drafter may
  // use all of `pages`.
  void add_decoding(std::span<const Token> tokens, int context_len, int state_index,
                    std::span<const int32_t> pages, uint64_t seed);
  // Needed if any of them has drafts: a span for each.
  void verify(std::span<const VerifiedSpan> sequences);
  // Makes that many spans of both those kinds. The new ones change nothing.
  void pad_spans(int count);
  // Asks for logits for a row of the sequence that was added last.
  void add_logit_row(int row, const SampleSettings& settings,
                     std::span<const LogitEdit> edits = {});

  // Numbers a mask for SampleSettings. Masks are not packed: they follow while the step runs.
  int add_mask() { return masks_++; }

  int masks() const { return masks_; }
  int rows() const { return static_cast<int>(tokens_.size()); }
  int logit_rows() const { return static_cast<int>(gather_.size()); }
  int decoding_count() const { return static_cast<int>(decoding_.size()); }
  bool verifies() const { return !verified_.empty(); }
  // One row per span, and logits for each.
  bool is_pure_decode() const { return prefills_.empty() && logit_rows() == rows(); }

  // Fills `image` with the bytes to upload to `device`. Pure decode steps with equal row counts
  // give equal results whatever their contexts and edits, so one graph serves them all.
  DeviceStep pack(std::byte* device, const StepLayout& layout, std::vector<std::byte>& image);

  Drafting drafting;

 private:
  void add_rows(std::span<const Token> tokens, int context_len, std::span<const int32_t> pages,
                Token next);

  std::vector<DecodingSpan> decoding_;
  std::vector<VerifiedSpan> verified_;
  std::vector<Token> next_tokens_;
  std::vector<Token> tokens_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> cache_slots_;
  std::vector<SequenceSpan> decodes_;
  std::vector<SequenceSpan> prefills_;
  std::vector<int32_t> pages_;
  std::vector<int32_t> gather_;
  std::vector<SampleSettings> settings_;
  std::vector<LogitEdit> edits_;
  int last_first_row_ = 0;
  int masks_ = 0;
};

}  // namespace nybble

// A request's images: what they add to its steps, and what they do to its positions.
#pragma once

#include <vector>

#include "engine/request.h"
#include "engine/request_context.h"
#include "engine/scheduler/scheduler.h"
#include "engine/worker/step_plan.h"

namespace nybble {

class PromptImages {
 public:
  PromptImages(std::vector<ImageSpan> images, const RequestContext& context);

  std::vector<HashedImage> hashed() const;
  // For the span that `plan` has just got.
  void add(const ScheduledSpan& scheduled, StepPlan& plan) const;

 private:
  // With M-RoPE, an image's tokens start from the position that comes next, and go on by their row
  // and their column. The text after it goes on from its longer side.
  RotaryPosition rotary_position(int index) const;

  std::vector<ImageSpan> images_;
  int token_side_;  // in pixels
  bool whole_;
  std::vector<int>
      shifts_;  // of the positions before each image and after the last; only for M-RoPE
};

}  // namespace nybble

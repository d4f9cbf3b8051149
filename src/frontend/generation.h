// Requests in the engine, whose updates the caller takes on its own thread.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "frontend/output_queue.h"
#include "frontend/processor.h"

namespace nybble {

struct GenerationResult {
  PreparedRequest request;
  // Each with its updates joined. One that breaks its schema has ended with an error.
  std::vector<RequestOutput> choices;
};

// Answers are as the model wrote them. Methods throw a std::runtime_error if the device fails.
class Generation {
 public:
  explicit Generation(Engine& engine) : engine_(engine) {}
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  // Cancels what is unfinished.
  ~Generation();

  // Its grammar must have been compiled.
  void submit(PreparedRequest request);

  struct Update {
    size_t choice;                        // of its request
    OutputQueue::Clock::time_point time;  // taken on the engine thread
    RequestOutput output;
  };
  // Waits a tenth of a second at most.
  std::optional<Update> next();

  size_t answered() const { return answered_; }
  bool finished() const { return answered_ == results_.size(); }
  // So far, in the order of submission.
  const std::vector<GenerationResult>& results() const { return results_; }
  // Once it has finished.
  std::vector<GenerationResult> take_results();

 private:
  struct Choice {
    RequestId id;
    size_t request;
    size_t index;
  };

  Engine& engine_;
  OutputQueue queue_;
  std::vector<GenerationResult> results_;
  std::vector<Choice> choices_;
  size_t answered_ = 0;
};

}  // namespace nybble

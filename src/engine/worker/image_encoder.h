// Runs a model's tower between steps. Embeddings go to the encoder cache, in host memory, and each
// step copies back the rows that it needs. So they take none of the device's memory.
#pragma once

#include <span>
#include <vector>

#include "engine/worker/step_plan.h"
#include "graph/executable.h"
#include "graph/model_buffers.h"
#include "models/vision/tower.h"

namespace nybble {

class ImageEncoder {
 public:
  // The back end and the model outlive it.
  ImageEncoder(Backend& backend, Executable& model, const Tower& tower,
               const ModelBuffers::Tower& buffers);

  // Runs each kernel on images of that many tokens.
  void warm_up(std::span<const int> token_counts) const;
  // Queues the tower for those that need it, and returns where all their rows will lie.
  std::vector<ImageRows> encode(std::span<const StepImage> images) const;

 private:
  void run_tower(ImageSize size, Executable::Blocks blocks) const;
  // Calls visit(row, address, bytes) for runs of rows that lie together in the cache.
  template <class Visit>
  void for_each_run(std::span<const int32_t> blocks, int first_row, int num_rows,
                    const Visit& visit) const;

  Backend& backend_;
  Executable& model_;
  ImageProcessing processing_;
  ModelBuffers::Tower buffers_;
  const std::byte* embeddings_;  // the tower's output
  size_t row_bytes_;
};

}  // namespace nybble

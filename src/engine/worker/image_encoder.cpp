#include "engine/worker/image_encoder.h"

#include <algorithm>

namespace nybble {

ImageEncoder::ImageEncoder(Backend& backend, Executable& model, const Tower& tower,
                           const ModelBuffers::Tower& buffers)
    : backend_(backend),
      model_(model),
      processing_(tower.processing),
      buffers_(buffers),
      embeddings_(model.address(tower.embeddings)),
      row_bytes_(tower.embedding_bytes()) {}

template <class Visit>
void ImageEncoder::for_each_run(std::span<const int32_t> blocks, int first_row, int num_rows,
                                const Visit& visit) const {
  const auto place = [&](int row) {
    return size_t{kKvBlockTokens} * blocks[row / kKvBlockTokens] + row % kKvBlockTokens;
  };
  const int end = first_row + num_rows;
  for (int row = first_row, next = row; row < end; row = next) {
    while (next < end && place(next) == place(row) + (next - row)) ++next;
    visit(row, buffers_.encoder_cache + place(row) * row_bytes_, (next - row) * row_bytes_);
  }
}

void ImageEncoder::warm_up(std::span<const int> token_counts) const {
  model_.watch_kernels(true);
  for (const int tokens : token_counts) {
    const ImageSize size{tokens * processing_.token_side(), processing_.token_side()};
    backend_.fill(buffers_.pixels, 0, kColors * size.pixels());
    run_tower(size, Executable::Blocks::distinct);
  }
  model_.watch_kernels(false);
}

std::vector<ImageRows> ImageEncoder::encode(std::span<const StepImage> images) const {
  std::vector<ImageRows> rows;
  for (const StepImage& image : images) {
    if (image.view != nullptr) {
      const ProfiledRange range(backend_, "encode an image");
      const Pixels& pixels = image.view->pixels;
      backend_.upload(buffers_.pixels, pixels.rgb.data(), pixels.rgb.size());
      run_tower(pixels.size, Executable::Blocks::all);
      for_each_run(image.blocks, 0, processing_.tokens(pixels.size),
                   [&](int row, std::byte* cached, size_t bytes) {
                     backend_.copy(cached, embeddings_ + row * row_bytes_, bytes);
                   });
    }
    for_each_run(image.blocks, image.first_row, image.num_rows,
                 [&](int row, const std::byte* cached, size_t bytes) {
                   rows.push_back({image.first_token + row - image.first_row, cached, bytes});
                 });
  }
  return rows;
}

void ImageEncoder::run_tower(ImageSize size, Executable::Blocks blocks) const {
  if (buffers_.host_vectors != nullptr) {
    backend_.copy(buffers_.vectors, buffers_.host_vectors, buffers_.vector_bytes);
  }
  Step step{
      .pixels = buffers_.pixels,
      .grid = {size.height / processing_.patch, size.width / processing_.patch, processing_.merge}};
  step.num_tokens = step.grid.count();
  model_.run(Stage::tower, step, blocks);
  step.num_tokens = processing_.tokens(size);
  model_.run(Stage::projector, step, blocks);
}

}  // namespace nybble

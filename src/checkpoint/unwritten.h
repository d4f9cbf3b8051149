// A downloader that sets a file's size first, and is interrupted, leaves a shard whose header and
// size are right and whose remaining bytes are zeros.
#pragma once

#include <filesystem>
#include <span>

#include "checkpoint/safetensors.h"

namespace nybble {

// Whether this is a matrix of a decoder layer that starts with values as varied as trained ones.
bool is_trained_matrix(const Tensor& tensor);

// Throws if the shard ends in zeros, or has a hole, where a sound one cannot. `tensors` are in the
// order of their data. `trained` says that some shard has a trained matrix. Of a sound shard,
// it usually reads the last page alone.
void expect_fully_written(const std::filesystem::path& path, std::span<const Tensor* const> tensors,
                          bool trained);

}  // namespace nybble

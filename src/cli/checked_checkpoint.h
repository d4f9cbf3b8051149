// For the commands that work for minutes, and should find a wrong checkpoint before they begin.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"

namespace nybble::cli {

// Throws if the tensors are not those that the model needs. Reads no matrix.
std::unique_ptr<Checkpoint> open_checked_checkpoint(const std::filesystem::path& folder,
                                                    const CheckpointOptions& options);

}  // namespace nybble::cli

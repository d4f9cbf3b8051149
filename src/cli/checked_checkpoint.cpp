#include "cli/checked_checkpoint.h"

#include "models/decoder.h"

namespace nybble::cli {

std::unique_ptr<Checkpoint> open_checked_checkpoint(const std::filesystem::path& folder,
                                                    const CheckpointOptions& options) {
  auto checkpoint = open_checkpoint(folder, options);
  Blueprint blueprint(*checkpoint, kBf16Kv);
  describe_model(blueprint);
  for (const VectorSource& read : blueprint.vectors()) read(*checkpoint);
  checkpoint->account_for_tensors();
  return checkpoint;
}

}  // namespace nybble::cli

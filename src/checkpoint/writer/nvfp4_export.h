// Writes a 16-bit checkpoint again in Model Optimizer's NVFP4 format.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/writer/output_folder.h"

namespace nybble {

// The tokenizer, the template and the other files that are copied if the source has them.
const std::vector<std::string>& companion_files();

struct ExportSummary {
  int quantized_matrices = 0;
  size_t source_bytes = 0;  // of tensors
  size_t written_bytes = 0;
};

// `checkpoint` is `source`, opened with quantize_nvfp4 and checked against its model. `version` is
// Nybble's. `may_stop` is called between tensors, and stops the export by throwing.
ExportSummary export_nvfp4(Checkpoint& checkpoint, std::span<const Matrix> matrices,
                           const std::filesystem::path& source, OutputFolder& out,
                           std::string_view version, const std::function<void()>& may_stop);

}  // namespace nybble

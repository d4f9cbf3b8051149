#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/ops.h"

namespace nybble {

// Unset values take a default that fits the device.
struct EngineOptions {
  std::string model;  // a folder or a Hub id
  std::string revision = "main";
  std::string tokenizer;           // a folder or a Hub id, where it is not the model's own
  std::string tokenizer_revision;  // empty takes the model's, or "main" of another id
  std::string chat_template;       // Jinja source that replaces the checkpoint's
  bool dummy_weights = false;
  bool quantize_nvfp4 = false;

  std::string device = "auto";
  int cpu_threads = 0;
  std::optional<int> activation_bits;       // unset follows the checkpoint, layer by layer
  std::optional<KvType> kv_type;            // unset follows the checkpoint
  std::vector<std::string> forced_kernels;  // each OP=NAME
  std::string tuning_folder;                // where `nybble tune` writes; empty uses no times
  bool graphs = true;
  bool prefix_caching = true;

  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  double gpu_memory_utilization = 0.92;
  std::optional<size_t> kv_cache_bytes;

  uint64_t seed = 0;
};

}  // namespace nybble

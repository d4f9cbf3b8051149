#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/ops.h"

namespace nybble {

enum class Speculation : uint8_t {
  automatic,  // mtp, if the checkpoint has that layer and the memory plan has room
  none,
  mtp,
  ngram,
  dflash,  // a block drafter from a checkpoint of its own, which may also be DFlash2 or DSpark
};

inline const char* speculation_name(Speculation method) {
  constexpr const char* kNames[] = {"automatic", "none", "mtp", "ngram", "dflash"};
  return kNames[static_cast<int>(method)];
}

struct ImageOptions {
  bool enabled = true;              // or else no tower is loaded
  std::string processor_overrides;  // a JSON object, from --mm-processor-kwargs
};

inline constexpr int kDefaultDrafts = 3;

struct SpeculationOptions {
  Speculation method = Speculation::automatic;
  // At most, for a sequence in a step. Unset takes kDefaultDrafts, or a drafter's whole block.
  std::optional<int> drafts;
  bool quantized = true;   // drafts with NVFP4 copies of 16-bit weights
  int shortest_match = 3;  // ngram
  int longest_match = 8;
  std::string model;  // dflash: a folder or a Hub id
  std::string revision = "main";
};

// The tiers below the device's prefix cache.
struct OffloadOptions {
  std::optional<size_t> host_bytes;  // unset takes a share of the host's memory
  std::string folder;                // empty writes nothing
  size_t disk_bytes = size_t{32} << 30;
};

struct SleepOptions {
  bool enabled = false;
  // After so long without a request the engine sleeps. Any request then wakes it.
  std::optional<double> idle_seconds;

  bool may_sleep() const { return enabled || idle_seconds; }
};

// Where the ranks of a model leave their messages for each other.
enum class MailPath : uint8_t {
  automatic,  // peer memory, if the cards allow it and it passes its check
  peer,
  host,
};

struct ParallelOptions {
  int ranks = 1;
  MailPath path = MailPath::automatic;
  double timeout_seconds = 120;  // for a rank that does not answer
  // For timing: only rank 0 runs, and exchanges nothing. Its output means nothing.
  bool first_rank_alone = false;
};

class Tokenizer;

// Gives the tokenizer by which outputs become text, or null. It runs on a thread of its own while
// the device opens, with the checkpoint's folder and the size of the model's vocabulary.
using TokenizerLoader =
    std::function<std::shared_ptr<const Tokenizer>(const std::filesystem::path& folder, int vocab)>;

// Unset values take a default that fits the device.
struct EngineOptions {
  std::string model;  // a folder or a Hub id
  std::string revision = "main";
  std::string hf_overrides;        // a JSON object that is merged over config.json
  TokenizerLoader load_tokenizer;  // without it, outputs have no text
  // Besides the checkpoint's. It is asked after load_tokenizer has returned.
  std::function<std::vector<Token>()> more_end_tokens;
  bool dummy_weights = false;
  bool quantize_nvfp4 = false;

  std::string device = "auto";
  int cpu_threads = 0;
  std::optional<int> activation_bits;       // unset follows the checkpoint, layer by layer
  std::optional<KvFormat> kv_format;        // unset follows the checkpoint
  std::vector<std::string> forced_kernels;  // each OP=NAME
  std::string tuning_folder;                // where `nybble tune` writes; empty uses no times
  bool graphs = true;
  bool prefix_caching = true;
  SpeculationOptions speculation;
  ImageOptions images;
  OffloadOptions offload;
  SleepOptions sleep;
  ParallelOptions parallel;

  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  double gpu_memory_utilization = 0.92;
  std::optional<size_t> kv_cache_bytes;
  // Of experts that stay off the device. Unset takes as many as the model needs to fit, and 0 none.
  std::optional<size_t> offloaded_bytes;
  bool embedding_on_host = true;  // where the card is small

  uint64_t seed = 0;
};

}  // namespace nybble

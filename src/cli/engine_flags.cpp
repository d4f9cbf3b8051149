#include "cli/engine_flags.h"

#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <utility>

#include "cli/flag_values.h"
#include "cli/speculation_flags.h"
#include "cli/vllm_flags.h"
#include "core/log.h"
#include "text/text_files.h"

namespace nybble::cli {
namespace {

using Value = const std::string&;

constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxCacheBytes = int64_t{1} << 50;

std::string file_or_template(const std::string& value) {
  std::error_code error;
  if (std::filesystem::is_regular_file(value, error)) return read_text_file(value);
  if (value.find('{') == std::string::npos) {
    fail("must be a file or a Jinja template, and '{}' is neither", value);
  }
  return value;
}

// Empty where there is no home.
std::string cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return std::filesystem::path(cache) / "nybble";
  const char* home = std::getenv("HOME");
  if (home != nullptr && *home != '\0') return std::filesystem::path(home) / ".cache/nybble";
  return {};
}

std::vector<Flag> model_flags(EngineOptions& options) {
  return {
      text_flag("MODEL,--model", "NAME", "A folder or a Hugging Face id", options.model),
      text_flag("--revision", "NAME", "A branch, tag or commit on the Hub", options.revision),
      text_flag("--tokenizer", "MODEL", "Take the tokenizer from there", options.tokenizer),
      {"--chat-template", "FILE", "A Jinja template, or its file, to replace the model's",
       [&](Value value) { options.chat_template = file_or_template(value); }},
      {"--load-format", "NAME", "auto, or dummy for random weights",
       [&](Value value) {
         require_one_of(value, {"auto", "safetensors", "fastsafetensors", "runai_streamer",
                                "instanttensor", "dummy"});
         options.dummy_weights = value == "dummy";
       }},
      {"--quantize", "nvfp4", "Quantize a 16-bit checkpoint while it loads",
       [&](Value value) {
         require_one_of(value, {"nvfp4"});
         options.quantize_nvfp4 = true;
       }},
      {"--seed", "N", "Seeds the requests that have no seed (default 0)",
       [&](Value value) {
         options.seed = parse_integer(value, 0, std::numeric_limits<int64_t>::max());
       }},
  };
}

std::vector<Flag> kernel_flags(EngineOptions& options) {
  return {
      {"--activation-bits", "BITS", "The lowest precision of activations: auto, 16, 8 or 4",
       [&](Value value) {
         require_one_of(value, {"auto", "16", "8", "4"});
         if (value != "auto") options.activation_bits = std::stoi(value);
       }},
      {"--kv-cache-dtype", "TYPE", "auto, bfloat16 or fp8",
       [&](Value value) {
         require_one_of(value, {"auto", "bfloat16", "fp8", "fp8_e4m3"});
         if (value != "auto") options.kv_type = value == "bfloat16" ? KvType::bf16 : KvType::e4m3;
       }},
      {"--kernel", "OP=NAME", "Force a kernel; may be repeated",
       [&](Value value) {
         if (value.find('=') == std::string::npos) fail("must be OP=NAME, not '{}'", value);
         options.forced_kernels.push_back(value);
       },
       Flag::Takes::repeated},
      boolean_flag("--enforce-eager", "Capture no graphs", [&](bool on) { options.graphs = !on; }),
  };
}

std::vector<Flag> size_flags(EngineOptions& options) {
  return {
      {"--max-model-len", "N", "Prompt plus output: 32768, 32K, or auto for what fits",
       [&](Value value) {
         if (value != "auto" && value != "-1") options.max_model_len = parse_count(value);
       }},
      {"--max-num-seqs", "N", "Sequences that run at once",
       [&](Value value) { options.max_num_seqs = parse_count(value); }},
      {"--max-num-batched-tokens", "N", "Tokens in one step",
       [&](Value value) { options.max_num_batched_tokens = parse_count(value); }},
      {"--gpu-memory-utilization,--device-memory-utilization", "SHARE",
       "Of the device's total memory (default 0.92)",
       [&](Value value) { options.gpu_memory_utilization = parse_number(value, 0.001, 1); }},
      {"--kv-cache-memory-bytes", "N", "The cache's exact size, such as 8G",
       [&](Value value) { options.kv_cache_bytes = parse_count(value, kMaxCacheBytes); }},
      boolean_flag("--enable-prefix-caching", "Reuse what prompts share (default on)",
                   [&](bool on) { options.prefix_caching = on; }),
  };
}

Flag variable_flag(const char* name, const char* variable) {
  return {name, "", "", [variable](Value value) { setenv(variable, value.c_str(), 1); }};
}

void set_dtype(Value value) {
  require_one_of(value, {"auto", "bfloat16", "float16", "half"});
  if (value == "auto" || value == "bfloat16") return;
  log_warning(
      "--dtype {} runs as bfloat16, which has more range and three bits less precision; sums are "
      "FP32",
      value);
}

void set_log_level_named(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  require_one_of(name, {"debug", "info", "warning", "error", "critical"});
  set_log_level(name == "debug"     ? LogLevel::debug
                : name == "info"    ? LogLevel::info
                : name == "warning" ? LogLevel::warning
                                    : LogLevel::error);
}

std::vector<Flag> rare_flags(EngineOptions& options) {
  return {
      text_flag("--tokenizer-revision", "", "", options.tokenizer_revision),
      variable_flag("--download-dir", "HF_HUB_CACHE"),
      variable_flag("--hf-token", "HF_TOKEN"),
      {"--dtype", "", "", set_dtype},
      {"--log-level", "", "", set_log_level_named},
  };
}

}  // namespace

std::vector<Flag> device_flags(EngineOptions& options) {
  return {
      text_flag("--device", "DEVICE", "auto, cpu, cuda[:N] or hip[:N]", options.device),
      {"--threads", "N", "CPU threads (default: every core)",
       [&](Value value) { options.cpu_threads = parse_integer(value, 0, kMaxThreads); }},
  };
}

std::vector<Flag> EngineFlags::after(std::vector<Flag> own) {
  options_.tuning_folder = cache_folder();
  add_group(own, "MODEL", model_flags(options_));
  add_group(own, "MODEL",
            {{"--served-model-name", "NAME", "The names that requests may give as their model",
              [this](Value value) { served_names_.push_back(value); }, Flag::Takes::list}});
  add_group(own, "MODEL", {speculation_flag(options_.speculation)});
  add_group(own, "", speculation_shorthands(options_.speculation));
  add_group(own, "DEVICE", device_flags(options_));
  add_group(own, "DEVICE", kernel_flags(options_));
  add_group(own, "SIZES", size_flags(options_));
  add_group(own, "", rare_flags(options_));
  add_group(own, "", vllm_engine_flags());
  return own;
}

const EngineOptions& EngineFlags::options() const {
  if (options_.model.empty()) fail("MODEL is missing; name a folder or a Hugging Face id");
  return options_;
}

}  // namespace nybble::cli

#include "cli/engine_flags.h"

#include <cstdlib>
#include <filesystem>
#include <limits>
#include <utility>

#include "cli/flag_values.h"
#include "core/log.h"
#include "text/text_files.h"

namespace nybble::cli {
namespace {

using Value = const std::string&;

constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxCacheBytes = int64_t{1} << 50;

void add_group(std::vector<Flag>& flags, const char* heading, std::vector<Flag> group) {
  for (Flag& flag : group) flags.emplace_back(std::move(flag)).group = heading;
}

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
         require_one_of(value, {"auto", "safetensors", "fastsafetensors", "dummy"});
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
      {"--enforce-eager,!--no-enforce-eager", "", "Capture no graphs",
       [&](Value value) { options.graphs = value != "true"; }, Flag::Takes::nothing},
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
      {"--gpu-memory-utilization", "SHARE", "Of the device's total memory (default 0.92)",
       [&](Value value) { options.gpu_memory_utilization = parse_number(value, 0.001, 1); }},
      {"--kv-cache-memory-bytes", "N", "The cache's exact size, such as 8G",
       [&](Value value) { options.kv_cache_bytes = parse_count(value, kMaxCacheBytes); }},
  };
}

// These set nothing. Each either holds already or is refused.
std::vector<Flag> compatibility_flags() {
  return {
      {"--dtype", "TYPE", "auto or bfloat16",
       [](Value value) {
         require_one_of(value, {"auto", "bfloat16"});
       }},
      {"--tensor-parallel-size", "1", "Also -tp",
       [](Value value) {
         if (value != "1") fail("must be 1, not '{}': a model runs on one device", value);
       }},
      {"--speculative-config", "none", "Speculative decoding is off",
       [](Value value) {
         if (value != "none") fail("must be none: speculative decoding is not supported");
       }},
      {"-q,--quantization", "NAME", "A hint; the checkpoint decides",
       [](Value value) {
         log_info("--quantization {} changes nothing: the checkpoint gives its own format", value);
       }},
      {"--block-size", "N", "Changes nothing",
       [](Value value) {
         log_info("--block-size {} changes nothing: the kernels fix the size of cache blocks",
                  parse_count(value));
       }},
      {"--enable-chunked-prefill,!--no-enable-chunked-prefill", "", "Changes nothing",
       [](Value value) {
         log_info(
             "--{}enable-chunked-prefill changes nothing: a prompt that exceeds a step is "
             "always split",
             value == "true" ? "" : "no-");
       },
       Flag::Takes::nothing},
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
  add_group(own, "DEVICE", device_flags(options_));
  add_group(own, "DEVICE", kernel_flags(options_));
  add_group(own, "SIZES", size_flags(options_));
  add_group(own, "ACCEPTED AS IN VLLM", compatibility_flags());
  return own;
}

const EngineOptions& EngineFlags::options() const {
  if (options_.model.empty()) fail("MODEL is missing; name a folder or a Hugging Face id");
  return options_;
}

}  // namespace nybble::cli

#include "options/engine_flags.h"

#include <cstdlib>
#include <filesystem>
#include <limits>
#include <random>
#include <utility>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text_file.h"
#include "checkpoint/hub.h"

namespace nybble {
namespace {

using Value = const std::string&;

constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxCacheBytes = int64_t{1} << 50;
constexpr double kMaxIdleSeconds = 365 * 86'400;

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

// So that restarts and replicas do not repeat each other's samples.
uint64_t random_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

// vLLM would fetch the id from ModelScope, where it may name another owner's model.
void refuse_modelscope(const std::string& name) {
  const char* variable = std::getenv("VLLM_USE_MODELSCOPE");
  if (variable == nullptr || (lower_case(variable) != "true" && lower_case(variable) != "1"))
    return;
  std::error_code ignored;
  if (name.empty() || std::filesystem::exists(name, ignored)) return;
  fail(
      "VLLM_USE_MODELSCOPE is not supported: download {0} with `modelscope download {0} "
      "--local_dir FOLDER` and name the folder, or unset the variable to use Hugging Face",
      name);
}

std::vector<Flag> model_flags(EngineOptions& options, TextOptions& text) {
  return {
      text_flag("MODEL,--model", "NAME", "A folder or a Hugging Face id", options.model),
      text_flag("--revision", "NAME", "A branch, tag or commit on the Hub", options.revision),
      text_flag("--tokenizer", "MODEL", "Take the tokenizer from there", text.tokenizer),
      {"--chat-template", "FILE", "A Jinja template, or its file, to replace the model's",
       [&](Value value) { text.chat_template = file_or_template(value); }},
      object_flag("--hf-overrides", R"(On top of config.json: {"rope_theta": 1e6})",
                  [&](const Json& value) { options.hf_overrides = object_in(value).dump(); }),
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
      {"--seed", "N", "Seeds the requests that have no seed (default: random)",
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
      {"--kv-cache-dtype", "TYPE", "auto, bfloat16, fp8 or nvfp4",
       [&](Value value) {
         if (value == "fp8_e5m2")
           fail("cannot be fp8_e5m2; fp8 has the same size and one more bit of precision");
         require_one_of(value, {"auto", "bfloat16", "fp8", "fp8_e4m3", "nvfp4"});
         if (value == "bfloat16") options.kv_format = kBf16Kv;
         if (value.starts_with("fp8")) options.kv_format = kFp8Kv;
         if (value == "nvfp4") options.kv_format = kNvfp4Kv;
       }},
      {"--kernel", "", "",
       [&](Value value) {
         if (value.find('=') == std::string::npos) fail("must be OP=NAME, not '{}'", value);
         options.forced_kernels.push_back(value);
       },
       Flag::Takes::repeated},
      boolean_flag("--enforce-eager", "Capture no graphs", [&](bool on) { options.graphs = !on; }),
  };
}

std::vector<Flag> parallel_flags(ParallelOptions& options) {
  return {
      {"-tp,--tensor-parallel-size", "N", "Share the model among so many GPUs (default 1)",
       [&](Value value) { options.ranks = parse_integer(value, 1, kMaxRanks); }},
      {"--all-reduce-path", "", "",
       [&](Value value) {
         require_one_of(value, {"auto", "peer", "host"});
         if (value != "auto") options.path = value == "peer" ? MailPath::peer : MailPath::host;
       }},
      {"--distributed-timeout-seconds", "", "",
       [&](Value value) { options.timeout_seconds = parse_number(value, 0.001, kMaxIdleSeconds); }},
  };
}

std::vector<Flag> size_flags(EngineOptions& options) {
  return {
      {"--max-model-len", "N", "Prompt plus output: 32768, 32K, or auto for what fits",
       [&](Value value) {
         if (value != "auto" && value != "-1") options.max_model_len = parse_count(value);
       }},
      count_flag("--max-num-seqs", "Sequences that run at once", options.max_num_seqs),
      count_flag("--max-num-batched-tokens", "Tokens in one step", options.max_num_batched_tokens),
      {"--gpu-memory-utilization,--device-memory-utilization", "SHARE",
       "Of the device's total memory (default 0.92)",
       [&](Value value) { options.gpu_memory_utilization = parse_number(value, 0.001, 1); }},
      count_flag("--kv-cache-memory-bytes", "The cache's exact size, such as 8G",
                 options.kv_cache_bytes, kMaxCacheBytes),
      {"--cpu-offload-gb", "GIB", "Of experts to keep in host memory (default: as needed)",
       [&](Value value) { options.offloaded_bytes = parse_gibibytes(value); }},
      boolean_flag("--enable-prefix-caching", "Reuse what prompts share (default on)",
                   [&](bool on) { options.prefix_caching = on; }),
  };
}

std::vector<Flag> offload_flags(OffloadOptions& options) {
  return {
      {"--kv-offloading-size", "", "",
       [&](Value value) { options.host_bytes = parse_gibibytes(value); }},
      text_flag("--kv-offloading-dir", "", "", options.folder),
      {"--kv-offloading-disk-size", "", "",
       [&](Value value) { options.disk_bytes = parse_gibibytes(value); }},
      {"--kv-offloading-backend", "", "", [](Value value) { require_one_of(value, {"native"}); }},
  };
}

std::vector<Flag> sleep_flags(SleepOptions& options) {
  return {
      boolean_flag("--enable-sleep-mode", "", [&](bool on) { options.enabled = on; }),
      {"--sleep-idle-seconds", "N", "Free the device after so long idle; a request wakes it",
       [&](Value value) {
         if (value != "-1") options.idle_seconds = parse_number(value, 0.001, kMaxIdleSeconds);
       }},
  };
}

void set_token(Value token) {
  setenv("HF_TOKEN", token.c_str(), 1);
  unsetenv("HF_HUB_DISABLE_IMPLICIT_TOKEN");  // This one is explicit.
}

void set_dtype(Value value) {
  require_one_of(value, {"auto", "bfloat16", "float16", "half"});
  if (value == "auto" || value == "bfloat16") return;
  log_warning(
      "--dtype {} runs as bfloat16, which has more range and three bits less precision; sums are "
      "FP32",
      value);
}

// As --activation-bits does, it gives the lowest precision that will do.
Flag state_type_flag(const char* name) {
  return {name, "", "", [name](Value value) {
            require_one_of(value, {"auto", "float32", "float16", "bfloat16"});
            if (value == "auto" || value == "float32") return;
            log_warning("{} {} runs as float32, which is more exact and takes twice the memory",
                        name, value);
          }};
}

// A format that a checkpoint may have. vLLM's other names have it quantize a 16-bit one.
void check_quantization_name(Value name) {
  for (const char* format : {"awq", "gptq", "modelopt", "compressed", "auto", "moe_wna16", "inc",
                             "fbgemm_fp8", "humming", "marlin"}) {
    if (name.starts_with(format)) return;
  }
  if (name == "fp8" || name == "mxfp4" || name == "nvfp4" || name == "None") return;
  fail(
      "cannot be '{}': leave it out for a quantized checkpoint, and give --quantize nvfp4 for a "
      "16-bit one",
      abridged(name));
}

// These two names have vLLM quantize the checkpoint if it is a 16-bit one.
void check_quantized(const EngineOptions& options, const std::string& name) {
  if (name != "fp8" && name != "mxfp4") return;
  const auto folder =
      resolve_model(options.model, {.revision = options.revision, .weights = false});
  if (Json::read_if_exists(folder / "config.json")["quantization_config"].present() ||
      path_exists(folder / "hf_quant_config.json"))
    return;
  fail("--quantization {} cannot quantize a 16-bit checkpoint; give --quantize nvfp4 instead",
       name);
}

void set_log_level_named(Value given) {
  const std::string name = lower_case(given);
  require_one_of(name, {"debug", "info", "warning", "error", "critical"});
  set_log_level(name == "debug"     ? LogLevel::debug
                : name == "info"    ? LogLevel::info
                : name == "warning" ? LogLevel::warning
                                    : LogLevel::error);
}

std::vector<Flag> rare_flags(TextOptions& text) {
  return {
      text_flag("--tokenizer-revision", "", "", text.tokenizer_revision),
      {"--download-dir", "", "", [](Value value) { setenv("HF_HUB_CACHE", value.c_str(), 1); }},
      {"--hf-token", "", "", set_token},
      {"--dtype", "", "", set_dtype},
      state_type_flag("--mamba-cache-dtype"),
      state_type_flag("--mamba-ssm-cache-dtype"),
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
  options_.engine.tuning_folder = cache_folder();
  options_.engine.seed = default_seed_ ? *default_seed_ : random_seed();
  add_group(own, "MODEL", model_flags(options_.engine, options_.text));
  add_group(own, "MODEL",
            {{"--served-model-name", "NAME", "The names that requests may give as their model",
              [this](Value value) { served_names_.push_back(value); }, Flag::Takes::list}});
  add_group(own, "MODEL", speculation_flags(options_.engine.speculation));
  add_group(own, "MODEL", image_flags(options_.engine.images, options_.processor.images));
  add_group(own, "DEVICE", device_flags(options_.engine));
  add_group(own, "DEVICE", parallel_flags(options_.engine.parallel));
  add_group(own, "DEVICE", kernel_flags(options_.engine));
  add_group(own, "DEVICE", sleep_flags(options_.engine.sleep));
  add_group(own, "SIZES", size_flags(options_.engine));
  add_group(own, "", offload_flags(options_.engine.offload));
  add_group(own, "", rare_flags(options_.text));
  add_group(own, "", {{"-q,--quantization", "", "", [this](Value value) {
                         check_quantization_name(value);
                         quantization_ = value;
                         log_info(
                             "--quantization changes nothing: the checkpoint gives its own format; "
                             "--quantize nvfp4 quantizes a 16-bit one");
                       }}});
  add_group(own, "", vllm_engine_flags());
  return own;
}

const PipelineOptions& EngineFlags::pipeline() const {
  if (options_.engine.model.empty()) fail("MODEL is missing; name a folder or a Hugging Face id");
  refuse_modelscope(options_.engine.model);
  refuse_modelscope(options_.text.tokenizer);
  refuse_modelscope(options_.engine.speculation.model);
  check_quantized(options_.engine, std::exchange(quantization_, {}));
  settle_drafter(options_.engine);
  return options_;
}

PipelineOptions library_options(std::span<const Keyword> keywords,
                                std::span<const std::string> arguments) {
  EngineFlags flags;
  if (!set_flags(flags.after(flags.request_flags()), arguments, keywords)) {
    fail("--help is for the command line");
  }
  PipelineOptions options = flags.pipeline();
  options.processor.reasoning_format = options.processor.reasoning_format.value_or(nullptr);
  options.processor.call_format = nullptr;
  return options;
}

}  // namespace nybble

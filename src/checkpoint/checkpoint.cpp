#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config_files.h"
#include "checkpoint/dummy.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/quantize.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr const char* kHeadWeight = "lm_head.weight";

// After an attention module's name.
constexpr std::pair<const char*, const char*> kKvScaleNames[] = {
    {".k_proj.k_scale", ".v_proj.v_scale"},            // Model Optimizer
    {".k_scale", ".v_scale"},                          // compressed-tensors
    {".k_proj.output_scale", ".v_proj.output_scale"},  // its first releases
    {".attn.k_scale", ".attn.v_scale"},                // as vLLM names them
    {".kv_scale", ".kv_scale"}};                       // one for both, from early FP8 exporters

constexpr const char* kKvZeroPoints[] = {".k_zero_point", ".v_zero_point"};
constexpr const char* kInputScales[] = {".input_scale", ".input_global_scale"};
// For queries, attention's probabilities and asymmetric inputs, none of which is quantized here.
constexpr const char* kOtherInputScales[] = {".input_zero_point", ".q_scale",
                                             ".q_zero_point",     ".q_proj.output_scale",
                                             ".prob_scale",       ".prob_output_scale"};

bool ends_with_any(std::string_view name, std::span<const char* const> endings) {
  return std::any_of(endings.begin(), endings.end(),
                     [&](const char* ending) { return name.ends_with(ending); });
}

bool is_kv_scale(std::string_view name) {
  return std::any_of(std::begin(kKvScaleNames), std::end(kKvScaleNames), [&](const auto& pair) {
    return name.ends_with(pair.first) || name.ends_with(pair.second);
  });
}

bool is_all_zeros(const Tensor& tensor) {
  return std::all_of(tensor.bytes.begin(), tensor.bytes.end(), [](uint8_t b) { return b == 0; });
}

// Merging an adapter often leaves its files behind, and the weights do not show whether it was.
void check_for_adapter(const std::filesystem::path& folder, bool dummy) {
  if (!path_exists(folder / kAdapterConfig)) return;
  constexpr const char* kRemedy = "merge it into its base model with PEFT's merge_and_unload";
  if (!path_exists(folder / "config.json") || (!dummy && find_shards(folder).names.empty())) {
    fail("{} holds a LoRA adapter ({}) and no model, but adapters are not supported; {}",
         folder.string(), kAdapterConfig, kRemedy);
  }
  if (dummy) return;
  log_warning("the LoRA adapter of {} is not applied; if these weights do not include it yet, {}",
              (folder / kAdapterConfig).string(), kRemedy);
}

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(const std::filesystem::path& folder, ConfigFiles files, bool quantize)
      : files_(std::move(files)), store_(folder), quantize_(quantize) {
    files_.prefix = store_.has_prefix(kNestedPrefix) ? kNestedPrefix : kFlatPrefix;
    if (files_.model.tied_head && has_own_head()) files_.model.tied_head = false;
  }

  const ModelConfig& config() const override { return files_.model; }
  const GenerationDefaults& generation_defaults() const override { return files_.generation; }
  const std::string& prefix() const override { return files_.prefix; }
  // The tensors decide: exporters drop the layer and leave its count in the config.
  std::string mtp_prefix() const override {
    for (const char* start : {"mtp.", "model.mtp."}) {
      if (files_.model.family == Family::qwen3_5 && store_.has_prefix(start)) return start;
    }
    return {};
  }
  bool declares_fp8_cache() const override { return files_.quantization.cache == CacheFormat::fp8; }

  WeightFormat describe_matrix(const std::string& module, int rows, int cols) override {
    const StoredMatrix matrix = stored_matrix(module, rows, cols);
    const WeightFormat format = reader_for(matrix).describe(matrix);
    if (may_map_input(matrix)) {
      const std::lock_guard lock(mutex_);
      mapped_formats_.emplace(module, format);
    }
    return quantize_ && suits_nvfp4(module, format, cols) ? kNvfp4A16Weights : format;
  }

  WeightPart read_matrix(const std::string& module, int rows, int cols) override {
    const StoredMatrix matrix = stored_matrix(module, rows, cols);
    const FormatReader& reader = reader_for(matrix);
    const WeightFormat format = reader.describe(matrix);
    WeightPart part = reader.read(matrix, format);
    if (!quantize_ || !suits_nvfp4(module, format, cols)) return part;
    const WideWeights weights{std::move(part), format.element, static_cast<size_t>(rows) * cols};
    return quantize_to_nvfp4(weights, largest_fused_weight(matrix));
  }

  std::optional<InputMap> read_input_map(const std::string& module, int cols) override {
    std::unique_lock lock(mutex_);
    const auto found = mapped_formats_.find(module);
    if (found == mapped_formats_.end()) return std::nullopt;
    lock.unlock();
    return input_map_of(stored_matrix(module, 0, cols), found->second);
  }

  std::vector<float> read_floats(const std::string& name,
                                 std::initializer_list<int> shape) override {
    const Tensor& tensor = store_.use(name);
    expect_shape(tensor, {shape.begin(), shape.end()});
    return finite_floats(tensor);
  }

  std::optional<KvScales> read_kv_scales(const std::string& module) override {
    if (files_.quantization.cache == CacheFormat::other) return std::nullopt;
    for (const auto& [key, value] : kKvScaleNames) {
      if (store_.find(module + key) == nullptr && store_.find(module + value) == nullptr) continue;
      const auto key_scale = calibrated_scale(store_.use(module + key));
      const auto value_scale = calibrated_scale(store_.use(module + value));
      if (!key_scale || !value_scale || has_kv_zero_points(module)) return std::nullopt;
      return KvScales{*key_scale, *value_scale};
    }
    return std::nullopt;
  }

  std::vector<SkippedTensors> account_for_tensors() const override {
    std::map<std::string, int> counts;
    std::vector<std::string_view> unknown;
    for (const std::string_view name : store_.unused()) {
      const char* reason = reason_to_skip(name);
      if (reason != nullptr) {
        ++counts[reason];
      } else {
        unknown.push_back(name);
      }
    }
    if (!unknown.empty()) {
      fail(
          "the checkpoint has tensor {}{}, for which {} has no use; the weights do not match "
          "config.json, or need a feature that is not supported",
          unknown[0], unknown.size() > 1 ? format_text(" and {} more", unknown.size() - 1) : "",
          files_.model.architecture);
    }
    std::call_once(warned_, [this] { warn_of_uncalibrated_scales(); });
    std::vector<SkippedTensors> skipped;
    skipped.reserve(counts.size());
    for (const auto& [reason, count] : counts) skipped.push_back({reason, count});
    return skipped;
  }

 private:
  StoredMatrix stored_matrix(const std::string& module, int rows, int cols) {
    return {store_, files_, module, rows, cols};
  }

  // Of the unquantized matrices that are fused with `one`. Each is searched only once.
  float largest_fused_weight(const StoredMatrix& one) {
    const std::vector<std::string> modules = fused_modules(one.module);
    std::unique_lock lock(mutex_);
    FusedWeights& fused = fused_weights_[modules.front()];
    lock.unlock();
    const std::lock_guard search(fused.mutex);
    if (fused.largest) return *fused.largest;
    float largest = 0;
    for (const std::string& name : modules) {
      const StoredMatrix alike = stored_matrix(name, one.rows, one.cols);
      const Tensor* weight = alike.find("weight");
      if (weight == nullptr || !weight->is_float() || weight->shape.size() != 2) continue;
      const StoredMatrix matrix = stored_matrix(name, weight->shape[0], weight->shape[1]);
      const WeightFormat format = kPlainReader.describe(matrix);
      const size_t count = weight->shape[0] * weight->shape[1];
      largest = std::max(
          largest, largest_weight({kPlainReader.read(matrix, format), format.element, count}));
    }
    return *(fused.largest = largest);
  }

  // A stored head that is no copy of the embedding, such as a quantized one, overrules a config
  // that ties them. transformers does the same.
  bool has_own_head() const {
    if (store_.find("lm_head.weight_packed") || store_.find("lm_head.qweight")) return true;
    const Tensor* head = store_.find(kHeadWeight);
    const Tensor* embedding = store_.find(files_.prefix + "embed_tokens.weight");
    if (head == nullptr || embedding == nullptr) return false;
    const auto pages = lease_pages({*head, *embedding});
    return head->dtype != embedding->dtype || head->shape != embedding->shape ||
           !std::equal(head->bytes.begin(), head->bytes.end(), embedding->bytes.begin());
  }

  // The scales that go with them would clip a cache that has none.
  bool has_kv_zero_points(const std::string& module) const {
    return std::any_of(std::begin(kKvZeroPoints), std::end(kKvZeroPoints), [&](const char* name) {
      const Tensor* zero_point = store_.find(module + name);
      return zero_point != nullptr && !is_all_zeros(*zero_point);
    });
  }

  void warn_of_uncalibrated_scales() const {
    std::vector<const Tensor*> scales = store_.starting_with("");
    std::erase_if(scales, [](const Tensor* tensor) {
      const bool scalar = tensor->shape.empty() || tensor->shape == std::vector<int64_t>{1};
      return !scalar || !tensor->is_float() ||
             !(ends_with_any(tensor->name, kInputScales) || is_kv_scale(tensor->name)) ||
             calibrated_scale(*tensor);
    });
    if (scales.empty()) return;
    log_warning(
        "calibration left no usable value in {}{}; each such layer runs as if it had no scale",
        scales[0]->name, scales.size() > 1 ? format_text(" and {} more", scales.size() - 1) : "");
  }

  // Null if there is none. Were a tensor's module unknown, its weight would still be refused.
  const char* reason_to_skip(std::string_view name) const {
    if (const UnservedPart* part = unserved_part(name)) return part->reason;
    if (name == kHeadWeight && files_.model.tied_head) return "tied head: a copy of the embedding";
    if (name.ends_with(".rotary_emb.inv_freq")) return "rotary table: computed from the config";
    if (ends_with_any(name, kInputScales) || ends_with_any(name, kOtherInputScales)) {
      return "input scale: the layer takes 16-bit activations";
    }
    if (is_kv_scale(name) || ends_with_any(name, kKvZeroPoints)) {
      return "KV scale: the cache is not in the format that it was calibrated for";
    }
    if (name.ends_with(".weight_zero_point") && is_all_zeros(*store_.find(name))) {
      return "zero point: it is zero";
    }
    return nullptr;
  }

  struct FusedWeights {
    std::mutex mutex;
    std::optional<float> largest;
  };

  ConfigFiles files_;
  TensorStore store_;
  bool quantize_;
  mutable std::once_flag warned_;
  std::mutex mutex_;  // guards the maps below, but not their entries
  std::map<std::string, WeightFormat> mapped_formats_;
  std::map<std::string, FusedWeights> fused_weights_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                            const CheckpointOptions& options) {
  check_for_adapter(folder, options.dummy);
  ConfigFiles files = read_config_files(folder);
  if (options.dummy) return make_dummy_checkpoint(std::move(files), options.quantize_nvfp4);
  return std::make_unique<StoredCheckpoint>(folder, std::move(files), options.quantize_nvfp4);
}

}  // namespace nybble

#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config_files.h"
#include "checkpoint/dummy.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/formats/sharded_table.h"
#include "checkpoint/module_names.h"
#include "checkpoint/quantize.h"
#include "checkpoint/slicing.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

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
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

bool is_kv_scale(std::string_view name) {
  return std::ranges::any_of(kKvScaleNames, [&](const auto& pair) {
    return name.ends_with(pair.first) || name.ends_with(pair.second);
  });
}

bool is_all_zeros(const Tensor& tensor) {
  return std::ranges::all_of(tensor.bytes, [](uint8_t b) { return b == 0; });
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

// In size, as the matrix's reader rounds it. 0 if the matrix is quantized already.
float largest_stored_weight(const StoredMatrix& matrix) {
  const StackSlice place = matrix.stack.value_or(StackSlice{});
  if (matrix.in_stack(StackLayout::blocks)) {
    const Tensor expert = expert_of(matrix.use_stack(""), place);
    return to_float(to_bf16(largest_finite(expert, place.part, place.parts)));
  }
  const auto largest_in = [](const Tensor& weight) {
    const float largest = weight.is_float() ? largest_finite(weight) : 0;
    return weight.dtype == Dtype::f32 ? to_float(to_bf16(largest)) : largest;
  };
  // Its parts are fused, and share a global scale anyway.
  if (matrix.in_stack(StackLayout::scaled))
    return largest_in(expert_of(matrix.use_stack(""), place));
  const Tensor* weight = matrix.find("weight");
  return weight != nullptr ? largest_in(*weight) : 0;
}

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(const std::filesystem::path& folder, ConfigFiles files, bool quantize)
      : files_(std::move(files)), store_(folder), quantize_(quantize) {
    files_.prefix = kFlatPrefix;
    for (const char* nested : kNestedPrefixes) {
      if (store_.has_prefix(nested)) files_.prefix = nested;
    }
  }

  const ConfigFiles& files() const override { return files_; }
  bool has_tensors(const std::string& prefix, bool /*declared*/) const override {
    return store_.has_prefix(prefix);
  }

  bool ties(const std::string& head, const std::string& embedding) override {
    if (store_.find(head + ".weight_packed") || store_.find(head + ".qweight")) return false;
    const Tensor* own = store_.find(head + ".weight");
    const Tensor* table = store_.find(embedding + ".weight");
    if (own == nullptr || table == nullptr || own == copied_head_) return true;
    const auto pages = lease_pages({*own, *table});
    if (own->dtype != table->dtype || own->shape != table->shape ||
        !std::ranges::equal(own->bytes, table->bytes)) {
      return false;
    }
    copied_head_ = own;
    return true;
  }

  WeightFormat describe_matrix(const Matrix& matrix) override {
    const StoredMatrix stored = stored_matrix(matrix);
    const WeightFormat format = reader_for(stored).describe(stored);
    if (may_map_input(stored)) {
      const std::lock_guard lock(mutex_);
      mapped_formats_.emplace(matrix.module, format);
    }
    return quantize_ && suits_nvfp4(matrix, format) ? kNvfp4A16Weights : format;
  }

  WeightPart read_matrix(const Matrix& matrix) override {
    const StoredMatrix stored = stored_matrix(matrix);
    const FormatReader& reader = reader_for(stored);
    const WeightFormat format = reader.describe(stored);
    const bool quantizes = quantize_ && suits_nvfp4(matrix, format);
    expect_sliceable(matrix, quantizes ? kNvfp4A16Weights : format);
    WeightPart part = reader.read(stored, format);
    if (!quantizes) return part;
    const Window window(matrix);
    const WideWeights weights{std::move(part), format.element,
                              size_t{1} * window.size_n() * window.size_k()};
    return quantize_to_nvfp4(weights, largest_for_global_scale(stored, weights));
  }

  std::optional<InputMap> read_input_map(const Matrix& matrix) override {
    std::unique_lock lock(mutex_);
    const auto found = mapped_formats_.find(matrix.module);
    if (found == mapped_formats_.end()) return std::nullopt;
    lock.unlock();
    return input_map_of(stored_matrix(matrix), found->second);
  }

  std::vector<float> read_floats(const SmallTensor& wanted) override {
    const Tensor& tensor = store_.use(wanted.name);
    expect_shape(tensor, {wanted.shape.begin(), wanted.shape.end()});
    return finite_floats(tensor);
  }

  std::vector<int64_t> read_integers(const std::string& name,
                                     const std::vector<int64_t>& dummy) override {
    const Tensor& tensor = store_.use(name);
    expect_shape(tensor, {std::ssize(dummy)});
    return integers(tensor);
  }

  HostTable map_table(const ShardedTable& table) override { return map_shards(store_, table); }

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

  void pass_over(const std::string& module, const std::string& reason) override {
    passed_over_[module] = reason;
  }

  void expect_all_used(const std::string& prefix) const override {
    for (const std::string_view name : store_.unused()) {
      if (!name.starts_with(prefix) || reason_to_skip(name) != nullptr) continue;
      fail("the checkpoint has tensor {}, for which there is no use", name);
    }
  }

  std::vector<SkippedTensors> account_for_tensors(const std::string& architecture) const override {
    std::map<std::string, int> counts;
    std::vector<std::string_view> unknown;
    for (const std::string_view name : store_.unused()) {
      const UnservedPart* part = unserved_part(name);
      const char* reason = part != nullptr ? part->reason : reason_to_skip(name);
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
          architecture);
    }
    std::call_once(warned_, [this] { warn_of_uncalibrated_scales(); });
    std::vector<SkippedTensors> skipped;
    skipped.reserve(counts.size());
    for (const auto& [reason, count] : counts) skipped.push_back({reason, count});
    return skipped;
  }

 private:
  StoredMatrix stored_matrix(const Matrix& matrix) { return {store_, files_.quantization, matrix}; }

  // Of the whole matrix, of which `own` is a rank's part, and of the unquantized ones that are
  // fused with it. Another global scale would round every block differently.
  float largest_for_global_scale(const StoredMatrix& matrix, const WideWeights& own) {
    if (matrix.fused.empty() || matrix.in_stack(StackLayout::blocks)) {
      if (!is_sliced(matrix)) return largest_weight(own);
      return matrix.statistic("largest weight", [&] { return largest_stored_weight(matrix); });
    }
    return store_.statistics.get("largest weight fused with " + matrix.fused.front(), [&] {
      float largest = 0;
      Matrix other = matrix;
      for (int part = 0; part < std::ssize(matrix.fused); ++part) {
        other.module = matrix.fused[part];
        if (other.stack) other.stack->part = part;
        largest = std::max(largest, largest_stored_weight(stored_matrix(other)));
      }
      return largest;
    });
  }

  // The scales that go with them would clip a cache that has none.
  bool has_kv_zero_points(const std::string& module) const {
    return std::ranges::any_of(kKvZeroPoints, [&](const char* name) {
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
    if (copied_head_ != nullptr && name == copied_head_->name)
      return "tied head: a copy of the embedding";
    for (const auto& [module, reason] : passed_over_) {
      if (name == module || name.starts_with(module + '.')) return reason.c_str();
    }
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

  ConfigFiles files_;
  TensorStore store_;
  bool quantize_;
  const Tensor* copied_head_ = nullptr;
  std::map<std::string, std::string> passed_over_;  // reasons, by module
  mutable std::once_flag warned_;
  std::mutex mutex_;  // guards the map below, but not its entries
  std::map<std::string, WeightFormat> mapped_formats_;
};

bool narrows(const Matrix& matrix, const WeightFormat& format) {
  return matrix.narrowed && matrix.role != Role::router && can_be_nvfp4(format, matrix.size_k);
}

}  // namespace

WeightFormat Checkpoint::loaded_format(const Matrix& matrix) {
  const WeightFormat format = describe_matrix(matrix);
  if (matrix.factor) read_floats(matrix.factor->tensor);  // It is checked with the headers.
  const WeightFormat loaded = narrows(matrix, format) ? kNvfp4A16Weights : format;
  expect_sliceable(matrix, loaded);
  return loaded;
}

// A part is row-major, so it serves for its leading outputs too.
WeightPart Checkpoint::load_matrix(const Matrix& matrix) {
  WeightPart part = read_matrix(matrix);
  if (matrix.narrowed && narrows(matrix, describe_matrix(matrix))) {
    const WideWeights weights{std::move(part), describe_matrix(matrix).element,
                              size_t{1} * matrix.loaded_n() * matrix.loaded_k()};
    part = quantize_to_nvfp4(weights, largest_weight(weights));
  }
  if (matrix.factor)
    part.global_scale *= read_floats(matrix.factor->tensor).at(matrix.factor->index);
  return part;
}

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                            const CheckpointOptions& options) {
  check_for_adapter(folder, options.dummy);
  const Json config = read_config(folder, options.hf_overrides);
  if (options.check_config != nullptr) options.check_config(config);
  ConfigFiles files = read_config_files(folder, config);
  if (options.dummy) return make_dummy_checkpoint(std::move(files), options.quantize_nvfp4);
  return std::make_unique<StoredCheckpoint>(folder, std::move(files), options.quantize_nvfp4);
}

}  // namespace nybble

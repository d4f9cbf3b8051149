#include "checkpoint/draft_weights.h"

#include <utility>

#include "checkpoint/module_names.h"
#include "checkpoint/quantize.h"

namespace nybble {
namespace {

class DraftWeights final : public Checkpoint {
 public:
  DraftWeights(std::unique_ptr<Checkpoint> stored, bool quantize)
      : stored_(std::move(stored)), mtp_(stored_->mtp_prefix()), quantize_(quantize) {}

  const ModelConfig& config() const override { return stored_->config(); }
  const GenerationDefaults& generation_defaults() const override {
    return stored_->generation_defaults();
  }
  const std::string& prefix() const override { return stored_->prefix(); }
  std::string mtp_prefix() const override { return mtp_; }
  bool declares_fp8_cache() const override { return stored_->declares_fp8_cache(); }

  WeightFormat describe_matrix(const std::string& module, int rows, int cols) override {
    const auto [name, stored_rows] = source_of(module, rows);
    const WeightFormat format = stored_->describe_matrix(name, stored_rows, cols);
    return narrows(module, format, cols) ? kNvfp4A16Weights : format;
  }

  // A part is row-major, so it serves for its leading rows too.
  WeightPart read_matrix(const std::string& module, int rows, int cols) override {
    if (!module.starts_with(mtp_)) return stored_->read_matrix(module, rows, cols);
    const auto [name, stored_rows] = source_of(module, rows);
    const WeightFormat format = stored_->describe_matrix(name, stored_rows, cols);
    WeightPart part = stored_->read_matrix(name, stored_rows, cols);
    if (!narrows(module, format, cols)) return part;
    const WideWeights weights{std::move(part), format.element, static_cast<size_t>(rows) * cols};
    return quantize_to_nvfp4(weights, largest_weight(weights));
  }

  std::optional<InputMap> read_input_map(const std::string& module, int cols) override {
    return stored_->read_input_map(source_of(module, 0).first, cols);
  }
  std::vector<float> read_floats(const std::string& tensor,
                                 std::initializer_list<int> shape) override {
    return stored_->read_floats(tensor, shape);
  }
  std::optional<KvScales> read_kv_scales(const std::string& module) override {
    return stored_->read_kv_scales(module);
  }
  std::vector<SkippedTensors> account_for_tensors() const override {
    return stored_->account_for_tensors();
  }

 private:
  std::pair<std::string, int> source_of(const std::string& module, int rows) const {
    if (!module.ends_with(kDraftHead)) return {module, rows};
    return {config().tied_head ? prefix() + "embed_tokens" : "lm_head", config().vocab};
  }

  bool narrows(const std::string& module, const WeightFormat& format, int cols) const {
    const bool wide = format.element == Element::bf16 || format.element == Element::f16;
    return quantize_ && wide && module.starts_with(mtp_) && !is_router(module) &&
           cols % kNvfp4Group == 0;
  }

  std::unique_ptr<Checkpoint> stored_;
  std::string mtp_;
  bool quantize_;
};

}  // namespace

std::unique_ptr<Checkpoint> with_draft_weights(std::unique_ptr<Checkpoint> stored, bool quantize) {
  if (stored->mtp_prefix().empty()) return stored;
  return std::make_unique<DraftWeights>(std::move(stored), quantize);
}

}  // namespace nybble

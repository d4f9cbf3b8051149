#include "checkpoint/with_drafter.h"

#include <utility>

#include "base/error.h"

namespace nybble {
namespace {

std::string own_name(const std::string& name) { return name.substr(kDrafterPrefix.size()); }

Matrix own_name(Matrix matrix) {
  matrix.module = own_name(matrix.module);
  for (std::string& module : matrix.fused) module = own_name(module);
  return matrix;
}

SmallTensor own_name(SmallTensor tensor) {
  tensor.name = own_name(tensor.name);
  return tensor;
}

class JoinedCheckpoint final : public Checkpoint {
  template <class Ask>
  auto ask_drafter(const Ask& ask) const {
    try {
      return ask(*drafter_);
    } catch (const Error& error) {
      fail("{}: {}", name_, error.what());
    }
  }

  // Calls a method of the checkpoint that has `name`, which is that of `subject`.
  template <class Method, class Subject, class... More>
  auto route(const std::string& name, Method method, const Subject& subject,
             const More&... more) const {
    if (!name.starts_with(kDrafterPrefix)) return (*model_.*method)(subject, more...);
    return ask_drafter(
        [&](Checkpoint& drafter) { return (drafter.*method)(own_name(subject), more...); });
  }

 public:
  JoinedCheckpoint(std::unique_ptr<Checkpoint> model, std::unique_ptr<Checkpoint> drafter,
                   std::string name)
      : model_(std::move(model)), drafter_(std::move(drafter)), name_(std::move(name)) {}

  const ConfigFiles& files() const override { return model_->files(); }
  bool has_tensors(const std::string& prefix, bool declared) const override {
    return route(prefix, &Checkpoint::has_tensors, prefix, declared);
  }
  bool ties(const std::string& head, const std::string& embedding) override {
    return model_->ties(head, embedding);
  }
  WeightFormat describe_matrix(const Matrix& matrix) override {
    return route(matrix.module, &Checkpoint::describe_matrix, matrix);
  }
  WeightPart read_matrix(const Matrix& matrix) override {
    return route(matrix.module, &Checkpoint::read_matrix, matrix);
  }
  std::optional<InputMap> read_input_map(const Matrix& matrix) override {
    return route(matrix.module, &Checkpoint::read_input_map, matrix);
  }
  std::vector<float> read_floats(const SmallTensor& tensor) override {
    return route(tensor.name, &Checkpoint::read_floats, tensor);
  }
  std::vector<int64_t> read_integers(const std::string& name,
                                     const std::vector<int64_t>& dummy) override {
    return route(name, &Checkpoint::read_integers, name, dummy);
  }
  HostTable map_table(const ShardedTable& table) override { return model_->map_table(table); }
  std::optional<KvScales> read_kv_scales(const std::string& module) override {
    return route(module, &Checkpoint::read_kv_scales, module);
  }
  void pass_over(const std::string& module, const std::string& reason) override {
    route(module, &Checkpoint::pass_over, module, reason);
  }
  void expect_all_used(const std::string& prefix) const override {
    route(prefix, &Checkpoint::expect_all_used, prefix);
  }
  std::vector<SkippedTensors> account_for_tensors(const std::string& architecture) const override {
    std::vector<SkippedTensors> skipped = model_->account_for_tensors(architecture);
    const std::vector<SkippedTensors> more =
        ask_drafter([](Checkpoint& drafter) { return drafter.account_for_tensors("the drafter"); });
    skipped.insert(skipped.end(), more.begin(), more.end());
    return skipped;
  }

 private:
  std::unique_ptr<Checkpoint> model_;
  std::unique_ptr<Checkpoint> drafter_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Checkpoint> with_drafter(std::unique_ptr<Checkpoint> model,
                                         std::unique_ptr<Checkpoint> drafter, std::string name) {
  return std::make_unique<JoinedCheckpoint>(std::move(model), std::move(drafter), std::move(name));
}

}  // namespace nybble

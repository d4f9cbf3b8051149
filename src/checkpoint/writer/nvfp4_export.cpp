#include "checkpoint/writer/nvfp4_export.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/progress.h"
#include "base/text_file.h"
#include "checkpoint/module_names.h"
#include "checkpoint/tensor_store.h"
#include "checkpoint/tensor_values.h"
#include "checkpoint/writer/metadata.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeight = ".weight";

// The packed values, the block scales and the global scale.
std::vector<TensorHeader> nvfp4_headers(const Matrix& matrix) {
  const std::string name = matrix.module + std::string(kWeight);
  const int64_t rows = matrix.size_n;
  const int64_t cols = matrix.size_k;
  const auto count = static_cast<size_t>(rows * cols);
  return {{name, "U8", {rows, cols / 2}, count / 2},
          {name + "_scale", "F8_E4M3", {rows, cols / kNvfp4Group}, count / kNvfp4Group},
          {name + "_scale_2", "F32", {}, sizeof(float)}};
}

// Such as the numbers of a hash.
bool is_list_of_integers(const Tensor& tensor) {
  return tensor.dtype_name == "I64" && tensor.shape.size() == 1;
}

// Each shard of the source becomes one shard, so all headers are known before a weight is read.
class Nvfp4Export {
 public:
  Nvfp4Export(Checkpoint& checkpoint, std::span<const Matrix> matrices, const fs::path& source)
      : checkpoint_(checkpoint), store_(source) {
    for (const Matrix& matrix : matrices) {
      if (checkpoint.describe_matrix(matrix).element != Element::e2m1) continue;
      const Tensor* own = store_.find(matrix.module + std::string(kWeight));
      quantized_[own != nullptr || !matrix.stack ? own : store_.find(matrix.stack->tensor)]
          .push_back(matrix);
    }
    const size_t count = store_.shards().size();
    for (const std::vector<const Tensor*>& tensors : store_.shards()) {
      std::vector<TensorHeader> headers;
      for (const Tensor* tensor : tensors) {
        for (TensorHeader& header : plan_tensor(*tensor)) headers.push_back(std::move(header));
        summary_.source_bytes += tensor->bytes.size();
      }
      const std::string name =
          format_text("model-{:05}-of-{:05}.safetensors", shards_.size() + 1, count);
      shards_.push_back(lay_out_shard(count == 1 ? kSingleShard : name, std::move(headers)));
      summary_.written_bytes += shards_.back().data_bytes;
    }
  }

  const ExportSummary& summary() const { return summary_; }
  const std::set<std::string>& excluded() const { return excluded_; }

  void write_shards(OutputFolder& out, const std::function<void()>& may_stop) const {
    Progress progress(format_text("quantizing {} matrices", summary_.quantized_matrices),
                      summary_.source_bytes);
    for (size_t index = 0; index < shards_.size(); ++index) {
      const ShardLayout& shard = shards_[index];
      const auto file = out.create(shard.name);
      file->write(shard.header);
      for (const Tensor* tensor : store_.shards()[index]) {
        may_stop();
        write_tensor(*tensor, shard, *file);
        progress.advance(tensor->bytes.size());
      }
      file->flush();
    }
    if (shards_.size() > 1) out.write(kShardIndex, shard_index_text(shards_));
  }

 private:
  // What a tensor becomes. vLLM takes a linear layer for quantized unless it is excluded.
  std::vector<TensorHeader> plan_tensor(const Tensor& tensor) {
    if (const UnservedPart* part = unserved_part(tensor.name)) {
      excluded_.insert(std::string(part->module) + "*");
    } else if ((!tensor.is_float() && !is_list_of_integers(tensor)) ||
               (tensor.name.ends_with("_scale") && !tensor.name.ends_with("per_expert_scale"))) {
      fail("the checkpoint is quantized already: it has the {} tensor {}; give the 16-bit original",
           tensor.dtype_name, tensor.name);
    } else if (quantized_.contains(&tensor)) {
      return plan_matrices(quantized_.at(&tensor));
    } else if (tensor.name.ends_with(kWeight) && tensor.shape.size() > 1) {
      excluded_.insert(tensor.name.substr(0, tensor.name.size() - kWeight.size()));
    } else if (tensor.shape.size() == 3) {
      excluded_.insert(tensor.name);  // a stack of experts
    }
    return {{tensor.name, tensor.dtype_name, tensor.shape, tensor.bytes.size()}};
  }

  std::vector<TensorHeader> plan_matrices(const std::vector<Matrix>& matrices) {
    summary_.quantized_matrices += static_cast<int>(matrices.size());
    std::vector<TensorHeader> headers;
    for (const Matrix& matrix : matrices) {
      for (TensorHeader& header : nvfp4_headers(matrix)) headers.push_back(std::move(header));
    }
    return headers;
  }

  void write_tensor(const Tensor& tensor, const ShardLayout& shard, const File& file) const {
    const auto write = [&](const std::string& name, const void* data, size_t bytes) {
      file.seek(shard.offsets.at(name));
      file.write({static_cast<const char*>(data), bytes});
    };
    if (!quantized_.contains(&tensor)) {
      const auto pages = lease_pages({tensor});
      if (unserved_part(tensor.name) == nullptr && tensor.is_float()) expect_finite(tensor);
      write(tensor.name, tensor.bytes.data(), tensor.bytes.size());
      return;
    }
    for (const Matrix& matrix : quantized_.at(&tensor)) {
      const WeightPart part = checkpoint_.read_matrix(matrix);
      const std::vector<TensorHeader> headers = nvfp4_headers(matrix);
      write(headers[0].name, part.values, headers[0].bytes);
      write(headers[1].name, part.scales, headers[1].bytes);
      write(headers[2].name, &part.global_scale, headers[2].bytes);
    }
  }

  Checkpoint& checkpoint_;
  TensorStore store_;
  std::vector<ShardLayout> shards_;
  std::map<const Tensor*, std::vector<Matrix>> quantized_;
  std::set<std::string> excluded_{"lm_head"};  // A tied head has no tensor to put it here.
  ExportSummary summary_;
};

// A tiktoken vocabulary may have any name.
std::vector<std::string> files_to_copy(const fs::path& source) {
  std::vector<std::string> names = companion_files();
  for (const fs::directory_entry& file : fs::directory_iterator(source)) {
    if (file.path().extension() == ".tiktoken") names.push_back(file.path().filename());
  }
  return names;
}

}  // namespace

const std::vector<std::string>& companion_files() {
  // clang-format off
  static const std::vector<std::string> names{
      "generation_config.json", "chat_template.jinja", "chat_template.json",
      "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
      "vocab.json", "merges.txt", "tokenizer.model",
      "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json",
      "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"};
  // clang-format on
  return names;
}

ExportSummary export_nvfp4(Checkpoint& checkpoint, std::span<const Matrix> matrices,
                           const fs::path& source, OutputFolder& out, std::string_view version,
                           const std::function<void()>& may_stop) {
  const Nvfp4Export plan(checkpoint, matrices, source);
  if (plan.summary().quantized_matrices == 0) {
    fail("{} has no layer to quantize: NVFP4 needs widths that are multiples of {}",
         source.string(), kNvfp4Group);
  }
  out.expect_room(plan.summary().written_bytes);
  // Python's JSON parser refuses a byte-order mark, and a template would print it.
  for (const std::string& name : files_to_copy(source)) {
    if (!exists_unless_broken(source / name)) continue;
    const MappedFile file(source / name);
    refuse_lfs_pointer(file.text(), source / name);
    const bool parsed = name.ends_with(".json") || name.ends_with(".jinja") || name == "merges.txt";
    out.write(name, parsed ? checked_text(file.text(), source / name) : file.text());
  }
  plan.write_shards(out, may_stop);
  const Nvfp4Configs configs =
      nvfp4_configs(read_text_file(source / "config.json"), plan.excluded(), version);
  out.write("hf_quant_config.json", configs.hf_quant_config);
  out.write("config.json", configs.config);
  may_stop();
  out.finish();
  return plan.summary();
}

}  // namespace nybble

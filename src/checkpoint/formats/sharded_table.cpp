#include "checkpoint/formats/sharded_table.h"

#include "base/error.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

std::vector<Tensor> shards_of(TensorStore& store, const std::string& module) {
  if (store.find(module + ".weight") != nullptr) return {store.use(module + ".weight")};
  const auto name = [&](size_t number) {
    return format_text("{}.shard_{}.weight", module, number);
  };
  std::vector<Tensor> shards{store.use(name(0))};
  while (store.find(name(shards.size())) != nullptr)
    shards.push_back(store.use(name(shards.size())));
  return shards;
}

Element table_element(const Tensor& shard) {
  if (shard.dtype == Dtype::bf16) return Element::bf16;
  if (shard.dtype == Dtype::f16) return Element::f16;
  if (shard.dtype == Dtype::e4m3) return Element::e4m3;
  fail(
      "tensor {} is {}, which is not supported for this table; use a checkpoint that has it in "
      "BF16, F16 or F8_E4M3",
      shard.name, shard.dtype_name);
}

}  // namespace

HostTable map_shards(TensorStore& store, const ShardedTable& wanted) {
  const auto shards = std::make_shared<std::vector<Tensor>>(shards_of(store, wanted.module));
  const Tensor& first = shards->front();
  HostTable table{.width = wanted.width,
                  .element = table_element(first),
                  .is_mapped = first.file != nullptr,
                  .owner = shards};
  int64_t rows = 0;
  for (const Tensor& shard : *shards) {
    if (shard.dtype != first.dtype) {
      fail("tensor {} is {} and {} is {}, but a table's shards must be stored alike", shard.name,
           shard.dtype_name, first.name, first.dtype_name);
    }
    expect_shape(shard, {shard.shape.empty() ? 1 : shard.shape[0], wanted.width});
    table.shards.push_back({rows += shard.shape[0], shard.bytes.data()});
    if (table.is_mapped) shard.file->expect_random_reads(shard.bytes);
  }
  if (table.element == Element::e4m3)
    table.scale = weight_scale_of(store.use(wanted.module + ".weight_scale"));
  return table;
}

}  // namespace nybble

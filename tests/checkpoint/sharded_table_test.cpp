// Tables that stay on the host.
#include <numeric>

#include "checkpoint/checkpoint_support.h"

namespace nybble::testing {
namespace {

class ShardedTables : public CheckpointFolder {
 protected:
  // Rows of two elements, from that value up.
  static RawTensor counting(int first, int rows) {
    std::vector<Bf16> values(size_t{2} * rows);
    for (Bf16& value : values) value = to_bf16(static_cast<float>(first++));
    return {"BF16", format_text("[{}, 2]", rows), bytes_of(values)};
  }

  HostTable map(const RawTensors& tensors) { return open_with(tensors)->map_table({"t", 2}); }

  static std::vector<float> gathered(const HostTable& table, const std::vector<int32_t>& rows) {
    std::vector<Bf16> out(2 * rows.size());
    table.gather(rows, out.data());
    std::vector<float> values(out.size());
    std::ranges::transform(out, values.begin(), [](Bf16 value) { return to_float(value); });
    return values;
  }
};

// So many rows take several threads, and the table outlives its checkpoint.
TEST_F(ShardedTables, JoinInTheOrderOfTheirNumbers) {
  RawTensors tensors;
  int rows = 0;
  for (int shard = 0; shard < 12; rows += 1 + shard++ % 3)
    tensors[format_text("t.shard_{}.weight", shard)] = counting(2 * rows, 1 + shard % 3);
  const HostTable table = map(tensors);
  ASSERT_EQ(table.rows(), rows);
  std::vector<int32_t> wanted;
  std::vector<float> expected;
  for (int i = 0; i < 3000; ++i) {
    const auto row = static_cast<float>(wanted.emplace_back(mix_bits(1, i) % rows));
    expected.insert(expected.end(), {2 * row, 2 * row + 1});
  }
  EXPECT_EQ(gathered(table, wanted), expected);
}

TEST_F(ShardedTables, MayBeOneTensorInFp16) {
  const RawTensor halves{"F16", "[2, 2]", bytes_of<uint16_t>({0, 0, 0x3C00, 0xC100})};
  EXPECT_THAT(gathered(map({{"t.weight", halves}}), {1}), ::testing::ElementsAre(1, -2.5));
}

TEST_F(ShardedTables, AreRefusedByName) {
  const RawTensor fp8{"F8_E4M3", "[1, 2]", "ab"};
  const auto refusal = [&](const RawTensors& tensors) { return error_of([&] { map(tensors); }); };
  EXPECT_THAT(refusal({{"t.shard_1.weight", fp8}}), Mentions("t.shard_0.weight"));
  EXPECT_THAT(refusal({{"t.shard_0.weight", fp8}}), Mentions("t.weight_scale"));
  EXPECT_THAT(refusal({{"t.shard_0.weight", {"U8", "[1, 2]", "ab"}}}), Mentions("U8", "F8_E4M3"));
  EXPECT_THAT(refusal({{"t.shard_0.weight", {"BF16", "[2, 1]", "abcd"}}}), Mentions("[2, 1]"));
  EXPECT_THAT(refusal({{"t.shard_0.weight", counting(0, 1)}, {"t.shard_1.weight", fp8}}),
              Mentions("t.shard_1.weight", "stored alike"));
}

// A hash that reached past the table would read other memory.
TEST_F(ShardedTables, MustHoldEveryRowOfTheirHash) {
  fs::copy(source_dir() / "tests/fixtures/qwen4", folder_);
  std::string file = read_file(folder_ / "model.safetensors");
  file.replace(file.find("shard_10"), 8, "shard_19");
  write("model.safetensors", file);
  EXPECT_THAT(error_of([&] { model_matrices(*open_checkpoint(folder_)); }),
              Mentions("ple_embedding", "head 3", "a shard may be missing"));
}

}  // namespace
}  // namespace nybble::testing

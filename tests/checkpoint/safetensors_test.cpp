#include "checkpoint/safetensors.h"

#include <random>

#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

Bytes view(const std::string& file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

std::string error_in(const std::string& file) {
  return error_of([&] { parse_safetensors(view(file), "shard"); });
}

std::string entry(const char* dtype, const char* shape, const char* offsets) {
  return json_object({{"dtype", dtype}, {"shape", shape}, {"data_offsets", offsets}});
}

std::string error_with_entry(const char* dtype, const char* shape, const char* offsets) {
  return error_in(safetensors(json_object({{"w", entry(dtype, shape, offsets)}}), "12345678"));
}

std::string good_file() {
  return safetensors({{"a", scalar(2)}, {"b", {"U8", "[2, 3]", "abcdef"}}, {"c", {"F16", "[0]"}}});
}

TEST(Safetensors, EveryTruncationIsNamed) {
  const std::string file = good_file();
  EXPECT_EQ(parse_safetensors(view(file), "shard").size(), 3U);
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(error_in(file.substr(0, size)), Mentions("shard", "truncated")) << size;
  }
}

TEST(Safetensors, BadEntriesAreNamed) {
  const char* f32 = R"("F32")";
  EXPECT_THAT(error_with_entry(f32, "[4]", "[0, 16]"), Mentions("tensor w", "past the end"));
  EXPECT_THAT(error_with_entry(f32, "[3]", "[0, 8]"), Mentions("[3]", "needs 12 bytes"));
  EXPECT_THAT(error_with_entry(f32, "[2]", "[8, 0]"), Mentions("w.data_offsets[1] is 0"));
  EXPECT_THAT(error_with_entry(f32, "[2]", "[0]"), Mentions("data_offsets", "two numbers"));
  EXPECT_THAT(error_with_entry(f32, "[2]", "[0, 18446744073709551615]"), Mentions("data_offsets"));
  EXPECT_THAT(error_with_entry(f32, "[-2]", "[0, 8]"), Mentions("w.shape[0] is -2"));
  EXPECT_THAT(error_with_entry(f32, "null", "[0, 4]"), Mentions("w.shape is missing"));
  EXPECT_THAT(error_with_entry(f32, "[4294967296, 4294967296]", "[0, 0]"), Mentions("larger"));
  EXPECT_THAT(error_with_entry(R"("Q4")", "[8]", "[0, 8]"), Mentions("Q4", "data type"));
  EXPECT_THAT(error_with_entry(f32, "[1]", "[4, 8]"), Mentions("gap"));
  EXPECT_THAT(error_with_entry(f32, "[1]", "[0, 4]"), Mentions("4 bytes follow"));
  const std::string whole = entry(f32, "[1]", "[0, 4]");
  EXPECT_THAT(error_in(safetensors(json_object({{"a", whole}, {"b", whole}}), "1234")),
              Mentions("overlaps"));
}

TEST(Safetensors, AnySpellingOfAHeaderGivesTheSameTensors) {
  for (
      const char* header :
      {R"({"w":{"dtype":"U8","shape":[2,4],"data_offsets":[0,8]}}   )",
       R"({"w": {"data_offsets": [0, 8], "shape": [1], "shape": [2, 4], "dtype": "U8"}})",
       R"({"\u0077": {"dtype": "U8", "shape": [2.0, 4], "data_offsets": [0, 8], "other": 1}})",
       R"({"__metadata__": {"é": "\""}, "w": {"dtype": "U8", "shape": [2, 4], "data_offsets": [0, 8]}})"}) {
    const std::vector<Tensor> tensors =
        parse_safetensors(view(safetensors(header, "12345678")), "");
    ASSERT_EQ(tensors.size(), 1U) << header;
    EXPECT_EQ(tensors[0].name + shape_text(tensors[0].shape), "w[2, 4]") << header;
  }
  for (const char* shape : {"[08]", "[8,]", "[8 8]"}) {
    EXPECT_THAT(error_with_entry(R"("U8")", shape, "[0, 8]"), Mentions("not valid JSON"));
  }
}

TEST(Safetensors, OtherFilesAreNamed) {
  EXPECT_THAT(error_in("version https://git-lfs.github.com/spec/v1\n"), Mentions("git lfs pull"));
  EXPECT_THAT(error_in("GGUF and so on"), Mentions("GGUF"));
  EXPECT_THAT(error_in("<!DOCTYPE html>"), Mentions("not a safetensors file"));
  EXPECT_THAT(error_in(safetensors("{\"a\": \xFF", "")), Mentions("not valid JSON"));
  EXPECT_THAT(error_in(safetensors("[]", "")), Mentions("JSON object"));
  EXPECT_THAT(error_in(safetensors(std::string(100000, '['), "")), Mentions("deeper than 64"));
}

TEST(Safetensors, ADamagedHeaderNeverYieldsBytesOutsideTheFile) {
  const std::string_view replacements = "0123456789-[]{}\",:e. \xC3";
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string file = good_file();
    file[random() % file.size()] = replacements[random() % replacements.size()];
    error_of([&] {
      for (const Tensor& tensor : parse_safetensors(view(file), "shard")) {
        EXPECT_GE(tensor.bytes.data(), view(file).data());
        EXPECT_LE(tensor.bytes.data() + tensor.bytes.size(), view(file).data() + file.size());
      }
      ++accepted;
    });
  }
  EXPECT_GT(accepted, 0);
}

class Shards : public CheckpointFolder {
 protected:
  Shards() {
    write("config.json", small_config());
    write("one.safetensors", safetensors({{"a", scalar(1)}}));
    write("two.safetensors", safetensors({{"b", scalar(2)}}));
  }
  void index_b_in(const std::string& shard) {
    const Fields map{{"a", R"("one.safetensors")"}, {"b", '"' + shard + '"'}};
    write("model.safetensors.index.json", json_object({{"weight_map", json_object(map)}}));
  }
  std::string error() {
    return error_of([&] { open_checkpoint(folder_); });
  }
};

TEST_F(Shards, AreFoundWithAndWithoutAnIndex) {
  EXPECT_EQ(open_checkpoint(folder_)->read_floats({"b", {}}), std::vector<float>{2});
  write("stale.safetensors", safetensors({{"b", scalar(3)}}));
  EXPECT_THAT(error(), Mentions("tensor b", "another shard"));
  index_b_in("two.safetensors");
  EXPECT_EQ(open_checkpoint(folder_)->read_floats({"b", {}}), std::vector<float>{2});
}

TEST_F(Shards, WhatIsMissingIsNamed) {
  index_b_in("three.safetensors");
  EXPECT_THAT(error(), Mentions("three.safetensors is missing"));
  index_b_in("one.safetensors");
  EXPECT_THAT(error(), Mentions("tensor b is missing", "one.safetensors"));

  fs::remove_all(folder_);
  EXPECT_THAT(error(), Mentions("no config.json"));
  write("config.json", small_config());
  EXPECT_THAT(error(), Mentions("no .safetensors", "--load-format dummy"));
  write("model.gguf", "GGUF");
  EXPECT_THAT(error(), Mentions("model.gguf", "not supported"));
  fs::create_directory(folder_ / "model.safetensors");
  EXPECT_THAT(error(), Mentions("model.safetensors is not a regular file"));
}

TEST_F(Shards, AnIndexCannotLeaveItsFolder) {
  const fs::path outside = temp_.path() / "outside.safetensors";
  fs::copy_file(folder_ / "two.safetensors", outside);
  for (const std::string& name : {outside.string(), std::string("../outside.safetensors")}) {
    index_b_in(name);
    EXPECT_THAT(error(), Mentions("weight_map.b", "own folder"));
  }
}

}  // namespace
}  // namespace nybble::testing

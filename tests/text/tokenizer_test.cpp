// Loading, refusals and extreme input. test_tokenizer.py compares results with `tokenizers`.
#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <thread>

#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kTokenizerJson = R"json({
  "added_tokens": [{"id": 9, "content": "<end>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": " ?\\p{L}+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"},
     "behavior": "Isolated"},
    {"type": "ByteLevel", "use_regex": false}]},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE",
    "vocab": {"a": 0, "b": 1, "Ġ": 2, "aa": 3, "ab": 4, "ĠĠ": 5, "ï": 6, "¿": 7, "½": 8},
    "merges": ["a b", ["a", "a"], "Ġ Ġ"]}})json";

class TokenizerTest : public ::testing::Test {
 protected:
  Tokenizer load(const std::string& text = kTokenizerJson) {
    std::ofstream(folder_.path() / "tokenizer.json") << text;
    return Tokenizer(folder_.path() / "tokenizer.json");
  }

  std::string error_with(const char* pointer, const std::string& value) {
    auto document = nlohmann::json::parse(kTokenizerJson);
    document[nlohmann::json::json_pointer(pointer)] = nlohmann::json::parse(value);
    return testing::error_of([&] { load(document.dump()); });
  }

  testing::TempDir folder_;
};

TEST_F(TokenizerTest, MergesByRankThenFromTheLeft) {
  const Tokenizer tokenizer = load();
  EXPECT_THAT(tokenizer.encode("aab", false), ElementsAre(0, 4));
  EXPECT_THAT(tokenizer.encode("aaa<end>", false), ElementsAre(3, 0, 9));
  EXPECT_THAT(tokenizer.encode("", true), ElementsAre());
}

TEST_F(TokenizerTest, DescribesItsTokens) {
  const Tokenizer tokenizer = load();
  EXPECT_EQ(tokenizer.size(), 10);
  EXPECT_EQ(tokenizer.bytes_of(5), "  ");
  EXPECT_EQ(tokenizer.find("<end>"), 9);
  EXPECT_EQ(tokenizer.find("ab"), 4);
  EXPECT_EQ(tokenizer.find("ba"), std::nullopt);
  EXPECT_TRUE(tokenizer.is_special(9));
  EXPECT_FALSE(tokenizer.is_special(0));
}

TEST_F(TokenizerTest, IdsWithoutATokenDecodeToNothing) {
  const std::vector<Token> tokens = {-1, 0, 10, 9, INT32_MAX};
  EXPECT_EQ(load().decode(tokens, false), "a<end>");
  EXPECT_EQ(load().decode(tokens, true), "a");
}

TEST_F(TokenizerTest, AddsTheTokensThatOnlyTheConfigLists) {
  std::ofstream(folder_.path() / "tokenizer_config.json") << R"({"added_tokens_decoder": {
      "9": {"content": "<end>", "special": true},
      "11": {"content": "<audio>", "special": true, "rstrip": true},
      "10": {"content": "<think>", "special": false}}})";
  const Tokenizer tokenizer = load();
  EXPECT_THAT(tokenizer.encode("<think><end><audio>  a", false), ElementsAre(10, 9, 11, 0));
  EXPECT_FALSE(tokenizer.is_special(10));
  EXPECT_TRUE(tokenizer.is_special(11));
}

TEST_F(TokenizerTest, RefusesAConfigThatNestsDeeplyEvenInsideAKey) {
  const std::string deep = std::string(500'000, '[') + std::string(500'000, ']');
  for (const std::string& tokens : {deep, "{\"" + deep + "\": {}}"}) {
    std::ofstream(folder_.path() / "tokenizer_config.json")
        << "{\"added_tokens_decoder\": " << tokens << "}";
    EXPECT_THAT(testing::error_of([&] { load(); }), HasSubstr("deeper than 64"));
  }
}

TEST_F(TokenizerTest, ReadsAFileWithAByteOrderMark) {
  EXPECT_EQ(load(std::string("\xEF\xBB\xBF") + kTokenizerJson + "\r\n").size(), 10);
}

TEST_F(TokenizerTest, ReadsBrokenCharactersAsReplacements) {
  EXPECT_THAT(load().encode("a\xFF\xE4\xB8", false), ElementsAre(0, 6, 7, 8, 6, 7, 8));
}

// Work that was quadratic, or recursive, in the length of a run would never finish these.
TEST_F(TokenizerTest, EncodesRunsOfMegabytes) {
  const Tokenizer tokenizer = load();
  constexpr size_t kRun = 2 << 20;
  EXPECT_EQ(tokenizer.encode(std::string(kRun, 'a'), false), std::vector<Token>(kRun / 2, 3));
  EXPECT_EQ(tokenizer.encode(std::string(kRun + 1, ' ') + "b", false).size(), kRun / 2 + 2);
  std::string marks = "b";
  while (marks.size() < kRun) marks += "\u0301\u0316";  // out of canonical order
  EXPECT_THAT(tokenizer.encode(marks, false), ElementsAre(1));
}

TEST_F(TokenizerTest, IsSharedBetweenThreads) {
  const Tokenizer tokenizer = load();
  const auto work = [&](const char* text, const std::vector<Token>& expected) {
    for (int i = 0; i < 20000; ++i) ASSERT_EQ(tokenizer.encode(text, false), expected);
  };
  const std::jthread other(work, "aa   ab", std::vector<Token>{3, 5, 2, 4});
  work("b b<end>", {1, 2, 1, 9});
}

TEST_F(TokenizerTest, TakesAPassageFromTheCacheOfItsOwnerAlone) {
  const Tokenizer tokenizer = load();
  // A tokenizer with no merges fills the cache, so that a hit shows in the tokens.
  auto document = nlohmann::json::parse(kTokenizerJson);
  document["model"]["merges"].clear();
  const MarkedText chat(std::string(40, 'a'));
  PassageCache cache(1 << 20);
  load(document.dump()).encode_chat(chat, false, SIZE_MAX, {&cache, "one"});
  EXPECT_EQ(tokenizer.encode_chat(chat, false, SIZE_MAX, {&cache, "one"}).size(), 40);
  EXPECT_EQ(tokenizer.encode_chat(chat, false, SIZE_MAX, {&cache, "two"}).size(), 20);
}

TEST_F(TokenizerTest, ACachedPassageCannotBecomeAControlToken) {
  const Tokenizer tokenizer = load();
  const std::string text = std::string(40, 'a') + "<end>";
  PassageCache cache(1 << 20);
  for (const bool trusted : {true, false, true, false}) {
    const auto tokens = tokenizer.encode_chat(MarkedText(text, trusted), false, SIZE_MAX, {&cache});
    EXPECT_EQ(std::ranges::count(tokens, 9), trusted ? 1 : 0);
  }
}

TEST_F(TokenizerTest, ACachedPassageMeetsTheSameLimit) {
  const Tokenizer tokenizer = load();
  std::string text;
  for (int word = 0; word < 20; ++word) text += " b";
  PassageCache cache(1 << 20);
  const auto encode = [&](size_t limit) {
    tokenizer.encode_chat(MarkedText(text), false, limit, {&cache});
  };
  EXPECT_THAT(testing::error_of([&] { encode(29); }), HasSubstr("at least 30 tokens"));
  encode(40);
  EXPECT_GT(cache.bytes(), 0);
  EXPECT_THAT(testing::error_of([&] { encode(29); }), HasSubstr("at least 30 tokens"));
}

TEST_F(TokenizerTest, RefusesWhatItCannotReproduceByName) {
  EXPECT_THAT(error_with("/model/type", R"("Unigram")"), HasSubstr("Unigram"));
  EXPECT_THAT(error_with("/model/byte_fallback", "true"), HasSubstr("byte_fallback"));
  EXPECT_THAT(error_with("/model/dropout", "0.1"), HasSubstr("dropout"));
  EXPECT_THAT(error_with("/model/unk_token", R"("a")"), HasSubstr("unk_token"));
  EXPECT_THAT(error_with("/normalizer/type", R"("NFKC")"), HasSubstr("NFKC"));
  EXPECT_THAT(error_with("/pre_tokenizer/type", R"("Metaspace")"), HasSubstr("Metaspace"));
  EXPECT_THAT(error_with("/pre_tokenizer/pretokenizers/0/behavior", R"("Removed")"),
              HasSubstr("Removed"));
  EXPECT_THAT(error_with("/post_processor/type", R"("BertProcessing")"), HasSubstr("Bert"));
  EXPECT_THAT(error_with("/decoder/type", R"("WordPiece")"), HasSubstr("WordPiece"));
}

TEST_F(TokenizerTest, RefusesPatternsThatTheTwoRegexEnginesReadDifferently) {
  const auto error_for = [&](const char* regex) {
    return error_with("/pre_tokenizer/pretokenizers/0/pattern/Regex", nlohmann::json(regex).dump());
  };
  EXPECT_THAT(error_for(R"(\h+)"), HasSubstr(R"(uses \h)"));
  EXPECT_THAT(error_for(R"(\p{Han})"), HasSubstr(R"(uses \p{Han})"));
  EXPECT_THAT(error_for("[a-z&&[^b]]"), HasSubstr("a class in a class"));
  EXPECT_THAT(error_for("(?m:.)"), HasSubstr("uses (?m"));
  EXPECT_THAT(error_for("a{1,3}+"), HasSubstr("{n,m}+"));
  EXPECT_THAT(error_for("a*"), HasSubstr("empty text"));
  EXPECT_THAT(error_for("(a"), HasSubstr("is invalid"));
}

TEST_F(TokenizerTest, NamesTheFaultInADamagedFile) {
  EXPECT_THAT(error_with("/model/merges/0", R"("b a")"), HasSubstr("needs the token 'ba'"));
  EXPECT_THAT(error_with("/model/merges/1", R"(["a"])"), HasSubstr("merge 1 is not a pair"));
  EXPECT_THAT(error_with("/model/vocab/a", "-1"), HasSubstr("'a' has the id -1"));
  EXPECT_THAT(error_with("/model/vocab/a", "4000000000"), HasSubstr("id 4000000000"));
  EXPECT_THAT(error_with("/model/vocab", "null"), HasSubstr("model.vocab is missing"));
  EXPECT_THAT(error_with("/added_tokens/0/content", "3"), HasSubstr("malformed"));
  EXPECT_THAT(testing::error_of([&] { load(std::string(kTokenizerJson, 200)); }),
              HasSubstr("tokenizer.json: it is not valid JSON"));
  EXPECT_THAT(testing::error_of([&] { load(std::string(100000, '[')); }), HasSubstr("nests"));
  EXPECT_THAT(testing::error_of([&] { const Tokenizer absent(folder_.path() / "absent.json"); }),
              HasSubstr("absent.json: No such file"));
}

}  // namespace
}  // namespace nybble

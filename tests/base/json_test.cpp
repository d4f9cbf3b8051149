#include "base/json.h"

#include <nlohmann/json.hpp>

#include "support/test_support.h"

namespace nybble {
namespace {

TEST(Json, BuildsWhatTheLibraryBuilds) {
  const char* text =
      R"({"z": [1, -2, 2.5, [], [[null]], {}], "a": {"y": true, "b": "\u00e9", "y": [0]},
                         "z": {"k": 18446744073709551615}, "m": [{"b": 1, "a": []}, ""]})";
  EXPECT_EQ(Json::parse_request(text, "it").dump(), JsonTree::parse(text).dump());
}

TEST(Json, HasLimits) {
  const auto nested = [](size_t depth) {
    return R"({"a":)" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_TRUE(Json::parse_request(nested(kMaxJsonDepth), "it").is_object());
  EXPECT_EQ(error_of([&] { Json::parse_request(nested(kMaxJsonDepth + 1), "it"); }),
            "it has more than 64 levels of nesting");
  std::string wide = "{";
  for (size_t key = 0; key <= kMaxJsonKeys; ++key) wide += format_text("\"{}\":0,", key);
  EXPECT_THAT(error_of([&] { Json::parse_request(wide, "it"); }), HasSubstr("2048 keys"));
}

TEST(Json, ReadsABomAndAbridgesWhatItQuotes) {
  EXPECT_EQ(Json::parse_request("\xEF\xBB\xBF{\"a\":\r\n1}\r\n", "it")["a"], 1);
  EXPECT_LT(error_of([] { Json::parse_request('"' + std::string(9999, 'x'), "it"); }).size(), 300);
}

TEST(Json, AChangeReachesNoCopy) {
  Json whole = {{"a", {{"b", 1}}}, {"list", std::vector{1, 2}}};
  const Json copy = whole;
  const Json part = whole["a"];
  whole.set("a", part.with("b", 2));
  whole.append("list", 3);
  EXPECT_EQ(whole.dump(), R"({"a":{"b":2},"list":[1,2,3]})");
  EXPECT_EQ(copy.dump(), R"({"a":{"b":1},"list":[1,2]})");
  EXPECT_EQ(part["b"], 1);
}

}  // namespace
}  // namespace nybble

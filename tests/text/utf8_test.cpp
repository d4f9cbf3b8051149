#include "text/utf8.h"

#include <random>

#include "support/test_support.h"

namespace nybble {
namespace {

TEST(Utf8, ReplacesEachBrokenCharacterOnce) {
  EXPECT_EQ(to_valid_utf8("aé世😀"), "aé世😀");
  EXPECT_EQ(to_valid_utf8("\xF0\x9F\x98!"), "\uFFFD!");
  EXPECT_EQ(to_valid_utf8("!\xE4\xB8"), "!\uFFFD");
  EXPECT_EQ(to_valid_utf8("\xC0\xAF"), "\uFFFD\uFFFD");            // overlong
  EXPECT_EQ(to_valid_utf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");  // a surrogate
}

TEST(Utf8Stream, HoldsBackOnlyAnUnfinishedCharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xF0"), "a");
  EXPECT_EQ(stream.push("\x9F\x98"), "");
  EXPECT_EQ(stream.push("\x80\xE4"), "😀");
  EXPECT_EQ(stream.push("!\xE4"), "\uFFFD!");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

TEST(Utf8Stream, PiecesAreValidAndJoinToTheWhole) {
  const std::string_view bytes = "a\x80\x90\xA0\xBF\xC2\xE0\xE4\xED\xF0\xF4\xFF";
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    Utf8Stream stream;
    std::string whole;
    std::string joined;
    for (int push = 0; push < 5; ++push) {
      std::string chunk(random() % 4, '\0');
      for (char& byte : chunk) byte = bytes[random() % bytes.size()];
      const std::string piece = stream.push(chunk);
      ASSERT_EQ(piece, to_valid_utf8(piece));
      whole += chunk;
      joined += piece;
    }
    ASSERT_EQ(joined + stream.finish(), to_valid_utf8(whole));
  }
}

}  // namespace
}  // namespace nybble

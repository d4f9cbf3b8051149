#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/error.h"

namespace nybble::testing {

inline std::filesystem::path source_dir() { return NYBBLE_SOURCE_DIR; }

// The folder of published configs and chat templates. Empty when there is none.
inline std::filesystem::path test_data() {
  const char* folder = std::getenv("NYBBLE_TEST_DATA");
  return folder != nullptr ? folder : "";
}

// A small trained Qwen3.5 in mixed formats, with a chat template and an expected.json.
inline std::filesystem::path sample_checkpoint() { return source_dir() / "tests/fixtures/sample"; }

#define REQUIRE_TEST_DATA() \
  if (::nybble::testing::test_data().empty()) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set"

// The message of the Error that `action` throws.
template <class Action>
std::string error_of(Action&& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

class TempDir {
 public:
  TempDir() {
    std::string name = std::filesystem::temp_directory_path() / "nybble-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot create {}", name);
    path_ = name;
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace nybble::testing

// What most tests use.
namespace nybble {
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using testing::error_of;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
}  // namespace nybble

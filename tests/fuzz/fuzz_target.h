// A target defines fuzz(). Throwing an Error is how a reader refuses its input; anything else that
// stops it is a finding.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input);

// An input of several parts has this between them. fuzz.py writes it too.
inline constexpr std::string_view kSeparator = "\n=====\n";

inline std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(input.size(), part.size() + kSeparator.size()));
  return part;
}

// For the readers that take a path. Each file gets the next part of `input`, if that is not empty.
inline std::filesystem::path write_files(std::initializer_list<const char*> names,
                                         std::string_view& input) {
  static const auto folder = std::filesystem::temp_directory_path() /
                             format_text("nybble-fuzz-{}", static_cast<int>(getpid()));
  std::filesystem::create_directories(folder);
  for (const char* name : names) {
    const std::string_view content = take_part(input);
    std::filesystem::remove(folder / name);
    if (!content.empty()) std::ofstream(folder / name, std::ios::binary) << content;
  }
  return folder;
}

inline void require(bool condition) {
  if (!condition) std::abort();
}

template <class Work>
void allow_refusal(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    require(*error.what() != '\0');
  }
}

}  // namespace nybble::fuzzing

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  nybble::fuzzing::allow_refusal([&] {
    nybble::fuzzing::fuzz({reinterpret_cast<const char*>(data), size});
  });
  return 0;
}

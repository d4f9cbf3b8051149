// A folder that gets all of its files or none.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace nybble {

// Files are written in a subfolder of this name, which only a killed process leaves behind.
inline constexpr const char* kUnfinishedFolder = "nybble-unfinished";

class OutputFolder {
 public:
  // Throws unless `folder` is new or holds only hidden files, and no other process is filling it.
  explicit OutputFolder(std::filesystem::path folder);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  // Takes away what was written, unless finish() has returned.
  ~OutputFolder();

  // Throws if the disk has less room.
  void expect_room(size_t bytes) const;
  // The caller flushes the file.
  std::unique_ptr<File> create(const std::string& name);
  void write(const std::string& name, std::string_view content);
  // Moves the files into place in the order of their creation, so that the last vouches for all.
  void finish();

 private:
  std::filesystem::path folder_;
  std::filesystem::path unfinished_;
  bool created_;
  File directory_;  // holds the lock
  std::vector<std::string> names_;
  size_t moved_ = 0;
  bool finished_ = false;
};

}  // namespace nybble

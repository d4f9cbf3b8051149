// An entry as a file: a header with its model, its name and a checksum, and then its bytes. A file
// may be cut short or changed at any time, so a reader trusts nothing that it has not checked.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cache/cache_storage.h"
#include "cache/entry.h"

namespace nybble {

inline constexpr std::string_view kEntrySuffix = ".kv";

// Creates the folder that holds the files under `parent`, for this user alone, and returns it.
std::filesystem::path make_private_folder(const std::filesystem::path& parent);

class EntryFiles {
 public:
  // `model` describes all that an entry's bytes depend on, besides its name.
  EntryFiles(std::filesystem::path folder, std::string_view model);

  const std::filesystem::path& folder() const { return folder_; }
  std::string file_name(const EntryName& name) const;
  static size_t file_bytes(const Extents& content);

  // Nothing unless that file has a sound header of this model.
  std::optional<EntryName> read_name(const std::string& file_name) const;
  // These throw an Error if they fail.
  void read(const EntryName& name, const Extents& content) const;
  void write(const EntryName& name, const Extents& content) const;

 private:
  std::filesystem::path folder_;
  BlockHash model_;
  std::string name_start_;  // of all this model's files
};

}  // namespace nybble

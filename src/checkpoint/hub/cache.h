// One model's folder in the cache that huggingface_hub also reads and writes:
//   blobs/ETAG               a file's content; ETAG.incomplete while it downloads
//   snapshots/COMMIT/NAME    a link to a blob
//   refs/REVISION            the commit of a branch or tag
//   .no_exist/COMMIT/NAME    says that the commit has no such file
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/files.h"

namespace nybble {

bool is_hex(std::string_view text, size_t digits);
inline bool is_commit(std::string_view text) { return is_hex(text, 40); }

// Every name that is passed in must already be known to be safe in a path.
class ModelCache {
 public:
  ModelCache(const std::filesystem::path& root, const std::string& model);

  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blob(const std::string& etag) const;
  std::string commit_of(const std::string& revision) const;  // empty if it is not known
  bool is_known_absent(const std::string& commit, const std::string& name) const;

  // Waits until no other process or thread holds the blob, and holds it while the result lives.
  std::unique_ptr<File> lock_blob(const std::string& etag) const;
  void link(const std::string& commit, const std::string& name, const std::string& etag) const;
  void record_absent(const std::string& commit, const std::string& name) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace nybble

// Files and mappings that close themselves, and whose failures are Errors that name the path.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace nybble {

using Bytes = std::span<const uint8_t>;

// Follows links, and never throws.
bool path_exists(const std::filesystem::path& path);

// Throws for a link whose target is gone, and for a folder or a pipe. Returns whether there is a
// file.
bool exists_unless_broken(const std::filesystem::path& path);

// Throws if `content` is what a clone without Git LFS has in place of a large file.
void refuse_lfs_pointer(std::string_view content, const std::string& source);

// Throws "cannot <action> <path>: <what errno says>".
[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path);

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class File {
 public:
  File(const std::filesystem::path& path, int open_flags);
  File(int descriptor, std::filesystem::path name);  // takes over the result of a system call
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  size_t size() const;  // throws unless it is a regular file
  void write(std::string_view bytes) const;
  void seek(size_t offset) const;
  void truncate(size_t size) const;
  void flush() const;

 private:
  int descriptor_;
  std::filesystem::path path_;
};

// A whole file, read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  Bytes bytes() const { return bytes_; }
  std::string_view text() const { return as_text(bytes_); }

  // Takes the pages wholly inside `range` out of this process. They stay in the page cache and
  // come back if they are read again.
  void drop_pages(Bytes range) const;
  // A fault in that range then reads its own page, and not those around it.
  void expect_random_reads(Bytes range) const;

 private:
  Bytes bytes_;
};

}  // namespace nybble

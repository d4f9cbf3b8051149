#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/numbers.h"

namespace nybble {

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool exists_unless_broken(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error)) return true;
  if (path_exists(path)) fail("{} is not a regular file", path.string());
  const std::filesystem::path target = std::filesystem::read_symlink(path, error);
  if (error) return false;
  fail(
      "{} is a link to {}, which is not there; copy or mount a Hugging Face cache folder with its "
      "blobs, or use `cp -rL`",
      path.string(), target.string());
}

void refuse_lfs_pointer(std::string_view content, const std::string& source) {
  if (content.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", source);
  }
}

void fail_with_errno(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path.string(), cause);
}

File::File(const std::filesystem::path& path, int open_flags)
    : File(open(path.c_str(), open_flags | O_CLOEXEC, 0666), path) {}

File::File(int descriptor, std::filesystem::path name)
    : descriptor_(descriptor), path_(std::move(name)) {
  if (descriptor_ < 0) fail_with_errno("open", path_);
}

File::~File() { close(descriptor_); }

size_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_with_errno("examine", path_);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path_.string());
  return status.st_size;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_with_errno("write", path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void File::seek(size_t offset) const {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) fail_with_errno("seek", path_);
}

void File::truncate(size_t size) const {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_with_errno("resize", path_);
}

void File::flush() const {
  if (fdatasync(descriptor_) != 0) fail_with_errno("write", path_);
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // Opening a named pipe must not wait.
  const size_t size = file.size();
  if (size == 0) return;
  const void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) fail_with_errno("map", path);
  bytes_ = {static_cast<const uint8_t*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
}

void MappedFile::drop_pages(Bytes range) const {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t offset = range.data() - bytes_.data();
  const size_t begin = round_up(offset, page);
  const size_t end = (offset + range.size()) / page * page;
  if (begin < end) madvise(const_cast<uint8_t*>(bytes_.data()) + begin, end - begin, MADV_DONTNEED);
}

void MappedFile::expect_random_reads(Bytes range) const {
  const size_t before = (range.data() - bytes_.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<uint8_t*>(range.data()) - before, before + range.size(), MADV_RANDOM);
}

}  // namespace nybble

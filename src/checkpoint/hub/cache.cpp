#include "checkpoint/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/blanks.h"
#include "base/error.h"
#include "base/log.h"
#include "base/text_file.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

void create_parent(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) {
    fail("cannot create {}: {}; set HF_HOME to a folder that you can write to",
         file.parent_path().string(), error.message());
  }
}

// Whoever held the lock may have deleted its file, and a lock on a deleted file excludes nobody.
bool still_names(const fs::path& path, const File& file) {
  struct stat named {};
  struct stat opened {};
  return stat(path.c_str(), &named) == 0 && fstat(file.descriptor(), &opened) == 0 &&
         named.st_ino == opened.st_ino;
}

}  // namespace

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

ModelCache::ModelCache(const fs::path& root, const std::string& model) {
  std::string name = "models--" + model;
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

fs::path ModelCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path ModelCache::blob(const std::string& etag) const { return folder_ / "blobs" / etag; }

std::string ModelCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  const std::string commit(path_exists(ref) ? trimmed(read_text_file(ref)) : "");
  return is_commit(commit) ? commit : "";
}

bool ModelCache::is_known_absent(const std::string& commit, const std::string& name) const {
  return path_exists(folder_ / ".no_exist" / commit / name);
}

std::unique_ptr<File> ModelCache::lock_blob(const std::string& etag) const {
  const fs::path path = locks_ / (etag + ".lock");
  create_parent(path);
  create_parent(blob(etag));
  while (true) {
    auto file = std::make_unique<File>(path, O_RDWR | O_CREAT);
    if (flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0) {
      // Some network file systems have no locks. A download's hash still guards it there.
      if (errno != EWOULDBLOCK) return file;
      log_info("waiting for another download of the same file, which holds {}", path.string());
      while (flock(file->descriptor(), LOCK_EX) != 0) {
        if (errno != EINTR) fail_with_errno("lock", path);
      }
    }
    if (still_names(path, *file)) return file;
  }
}

void ModelCache::link(const std::string& commit, const std::string& name,
                      const std::string& etag) const {
  const fs::path path = snapshot(commit) / name;
  if (path_exists(path)) return;
  create_parent(path);
  unlink(path.c_str());  // It may be a link whose blob is gone.
  if (symlink(blob(etag).lexically_relative(path.parent_path()).c_str(), path.c_str()) == 0) return;
  // Where there are no links, the snapshot holds the file itself.
  if (std::rename(blob(etag).c_str(), path.c_str()) != 0) fail_with_errno("create", path);
}

void ModelCache::record_absent(const std::string& commit, const std::string& name) const {
  // This only saves a request, so a read-only cache is no reason to stop.
  const fs::path path = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  mknod(path.c_str(), S_IFREG | 0666, 0);
}

void ModelCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  const fs::path draft = folder_ / format_text(".ref-{}.incomplete", gettid());
  create_parent(ref);
  File(draft, O_WRONLY | O_CREAT | O_TRUNC).write(commit);
  if (std::rename(draft.c_str(), ref.c_str()) != 0) fail_with_errno("write", ref);
}

}  // namespace nybble

#include "checkpoint/writer/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// Returns whether it is new.
bool make_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::is_directory(folder, error)) return false;
  if (path_exists(folder)) fail("{} is a file; name a new or empty folder", folder.string());
  fs::create_directories(folder, error);
  if (error) fail("cannot create the folder {}: {}", folder.string(), error.message());
  return true;
}

[[noreturn]] void refuse_occupied(const fs::path& folder, const std::string& name) {
  fail("{} already holds {}; name a new or empty folder", folder.string(), name);
}

}  // namespace

OutputFolder::OutputFolder(fs::path folder)
    : folder_(std::move(folder)),
      unfinished_(folder_ / kUnfinishedFolder),
      created_(make_folder(folder_)),
      directory_(folder_, O_RDONLY | O_DIRECTORY) {
  // Some network file systems cannot lock a folder, and are used without.
  if (flock(directory_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another process is writing {}; wait for it, or name another folder", folder_.string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || name == "lost+found") continue;
    if (name != kUnfinishedFolder || !entry.is_directory()) refuse_occupied(folder_, name);
  }
  std::error_code ignored;
  fs::remove_all(unfinished_, ignored);
  make_folder(unfinished_);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(unfinished_, ignored);
  if (finished_) return;
  while (moved_ > 0) fs::remove(folder_ / names_[--moved_], ignored);
  if (created_) fs::remove(folder_, ignored);
}

void OutputFolder::expect_room(size_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(unfinished_, error);
  if (error || space.capacity == 0 || space.available >= bytes) return;
  fail("the checkpoint needs {:.1f} MB, and the disk of {} has {:.1f} MB free; make room there",
       bytes / 1e6, folder_.string(), space.available / 1e6);
}

std::unique_ptr<File> OutputFolder::create(const std::string& name) {
  names_.push_back(name);
  return std::make_unique<File>(unfinished_ / name, O_WRONLY | O_CREAT | O_EXCL);
}

void OutputFolder::write(const std::string& name, std::string_view content) {
  const auto file = create(name);
  file->write(content);
  file->flush();
}

void OutputFolder::finish() {
  for (; moved_ < names_.size(); ++moved_) {
    const std::string& name = names_[moved_];
    // After a power cut too, the last file must not be there without the others.
    if (moved_ + 1 == names_.size()) fsync(directory_.descriptor());
    if (path_exists(folder_ / name)) refuse_occupied(folder_, name);
    if (std::rename((unfinished_ / name).c_str(), (folder_ / name).c_str()) != 0) {
      fail_with_errno("write", folder_ / name);
    }
  }
  fsync(directory_.descriptor());
  finished_ = true;
}

}  // namespace nybble

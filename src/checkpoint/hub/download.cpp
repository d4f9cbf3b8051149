#include "checkpoint/hub/download.h"

#include <fcntl.h>

#include <boost/hash2/sha1.hpp>
#include <boost/hash2/sha2.hpp>
#include <cstdio>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/http.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

class ContentHash {
 public:
  explicit ContentHash(const RemoteFile& file) : etag_(file.etag) {
    const std::string git_header = format_text("blob {}", file.size);
    sha1_.update(git_header.c_str(), git_header.size() + 1);
  }

  void add(std::string_view bytes) {
    if (is_hex(etag_, 64)) sha256_.update(bytes.data(), bytes.size());
    if (is_hex(etag_, 40)) sha1_.update(bytes.data(), bytes.size());
  }

  // A mirror may use tags that are no hash of ours, which leaves only the size to check.
  bool matches() {
    if (is_hex(etag_, 64)) return to_string(sha256_.result()) == etag_;
    return !is_hex(etag_, 40) || to_string(sha1_.result()) == etag_;
  }

 private:
  std::string etag_;
  boost::hash2::sha1_160 sha1_;
  boost::hash2::sha2_256 sha256_;
};

// The .incomplete file, and the hash of what it holds.
class Transfer {
 public:
  Transfer(const RemoteFile& remote, const fs::path& path, Progress& progress)
      : remote_(remote), file_(path, O_WRONLY | O_CREAT | O_APPEND), progress_(progress) {
    if (file_.size() > remote_.size) file_.truncate(0);
    const MappedFile earlier(path);
    hash_.add(earlier.text());
    size_ = earlier.bytes().size();
    progress_.skip(size_);
  }

  bool is_empty() const { return size_ == 0; }

  // Returns whether the content is the right one. If it is not, it is thrown away.
  bool complete(const HubSettings& settings) {
    uint64_t furthest = size_;
    Retries retries(settings, remote_.name);
    while (size_ < remote_.size) {
      try {
        request_rest(settings);
      } catch (const TransientError& error) {
        const bool advanced = size_ > furthest;
        furthest = std::max(furthest, size_);
        if (advanced) {
          retries.reset();
        } else if (!retries.wait_after(error)) {
          throw HubError(format_text("{} stopped at byte {} of {}, where it will resume: {}",
                                     remote_.name, size_, remote_.size, error.what()));
        }
      }
    }
    file_.flush();
    if (hash_.matches()) return true;
    discard();
    return false;
  }

 private:
  void request_rest(const HubSettings& settings) {
    bool started = false;
    const auto receive = [&](long status, std::string_view bytes) {
      if (!started && status == 200) discard();  // The server sends the whole file.
      started = true;
      append(bytes);
    };
    const long status = send(settings, {remote_.path, size_, receive}).status;
    // A CDN refuses a signed address that has expired, and each request gets a new one.
    if (status == 403) throw TransientError("the server answered with status 403");
    if (status != 200 && status != 206) {
      throw HubError(
          format_text("the server answered with status {} for {}", status, remote_.name));
    }
    if (size_ < remote_.size) throw TransientError("the answer ended early");
  }

  void append(std::string_view bytes) {
    if (bytes.size() > remote_.size - size_) {
      discard();
      fail("the server sent more than the {} bytes that {} has", remote_.size, remote_.name);
    }
    file_.write(bytes);
    hash_.add(bytes);
    size_ += bytes.size();
    progress_.advance(bytes.size());
  }

  void discard() {
    file_.truncate(0);
    hash_ = ContentHash(remote_);
    progress_.skip(-static_cast<int64_t>(size_));
    size_ = 0;
  }

  const RemoteFile& remote_;
  File file_;
  Progress& progress_;
  ContentHash hash_{remote_};
  uint64_t size_ = 0;
};

}  // namespace

void download(const HubSettings& settings, const RemoteFile& file, const fs::path& blob,
              Progress& progress) {
  const fs::path partial = blob.string() + ".incomplete";
  Transfer transfer(file, partial, progress);
  const bool resumed = !transfer.is_empty();  // If so, a wrong hash may be the old part's fault.
  if (!transfer.complete(settings) && !(resumed && transfer.complete(settings))) {
    fail("{} arrived damaged: its content does not have the hash {}; try again", file.name,
         file.etag);
  }
  if (std::rename(partial.c_str(), blob.c_str()) != 0) fail_with_errno("create", blob);
}

}  // namespace nybble

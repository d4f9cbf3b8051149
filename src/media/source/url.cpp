#include "media/source/url.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/blanks.h"
#include "base/files.h"
#include "media/decode/decode.h"
#include "media/source/data_url.h"
#include "media/source/fetch.h"
#include "media/source/parsed_url.h"

namespace nybble {
namespace {

constexpr size_t kMaxUrlBytes = size_t{64} << 10;

bool has_scheme(std::string_view url, std::string_view scheme) {
  return lower_case(url.substr(0, scheme.size())) == scheme;
}

// The message does not tell whether something outside the folder exists.
void require_inside(const std::filesystem::path& path, const std::filesystem::path& folder) {
  if (std::ranges::mismatch(folder, path).in1 == folder.end()) return;
  fail("its file is not under --allowed-local-media-path; move it there, or send a data URL");
}

std::string read_local_file(const std::string& url, const std::filesystem::path& folder) {
  if (folder.empty()) {
    fail("it is a file, and those are read only under --allowed-local-media-path; send a data URL");
  }
  std::error_code error;
  std::filesystem::path path = ParsedUrl(url).part(CURLUPART_PATH, CURLU_URLDECODE);
  // After a folder that does not exist, the first round only takes out each `..`.
  for (int round = 0; round < 2; ++round) path = std::filesystem::weakly_canonical(path, error);
  require_inside(path, folder);
  const File file(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
  // A folder on the way may have become a link since.
  require_inside(
      std::filesystem::read_symlink(format_text("/proc/self/fd/{}", file.descriptor()), error),
      folder);
  const size_t size = file.size();
  check_image_file_bytes(size);
  // Not mapped, as a file that shrinks meanwhile would then end the process.
  std::string bytes(size, '\0');
  const ssize_t count = read(file.descriptor(), bytes.data(), size);
  if (count < 0) fail_with_errno("read", path);
  bytes.resize(count);
  return bytes;
}

}  // namespace

bool is_remote_url(std::string_view url) {
  return has_scheme(url, "http://") || has_scheme(url, "https://");
}

std::string read_url(const std::string& url, const UrlRules& rules, const std::stop_token& stop) {
  if (is_data_url(url)) return bytes_of_data_url(url);
  const bool local = has_scheme(url, "file:");
  if (!local && !is_remote_url(url)) {
    fail("its URL must begin with data:, http://, https:// or file://");
  }
  if (url.size() > kMaxUrlBytes) fail("its URL is longer than {} bytes", kMaxUrlBytes);
  return local ? read_local_file(url, rules.local_folder) : fetch_url(url, rules, stop);
}

}  // namespace nybble

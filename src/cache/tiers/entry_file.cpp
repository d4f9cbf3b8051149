#include "cache/tiers/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#include <boost/hash2/xxhash.hpp>

#include <algorithm>
#include <climits>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace nybble {
namespace {

// Opening a named pipe must not wait.
constexpr int kReadFlags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK;

struct EntryHeader {
  BlockHash model;
  EntryName name;
  uint64_t checksum;  // of the content

  bool operator==(const EntryHeader&) const = default;
};
static_assert(std::has_unique_object_representations_v<EntryHeader>);

uint64_t checksum_of(const Extents& content) {
  boost::hash2::xxhash_64 hash;
  for (const std::span<std::byte> extent : content) hash.update(extent.data(), extent.size());
  return hash.result();
}

std::string hex_of(std::span<const uint8_t> bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += format_text("{:02x}", byte);
  return text;
}

// `call` is readv or writev. Returns whether it moved every byte.
bool move_all(decltype(&readv) call, const File& file, EntryHeader& header,
              const Extents& content) {
  std::vector<iovec> parts = {{&header, sizeof header}};
  for (const std::span<std::byte> extent : content) parts.push_back({extent.data(), extent.size()});
  for (std::span<iovec> left = parts; !left.empty();) {
    const ssize_t result = call(file.descriptor(), left.data(),
                                static_cast<int>(std::min<size_t>(left.size(), IOV_MAX)));
    if (result < 0 && errno == EINTR) continue;
    if (result <= 0) return false;
    auto moved = static_cast<size_t>(result);
    for (; !left.empty() && moved >= left[0].iov_len; left = left.subspan(1)) {
      moved -= left[0].iov_len;
    }
    if (moved > 0)
      left[0] = {static_cast<char*>(left[0].iov_base) + moved, left[0].iov_len - moved};
  }
  return true;
}

}  // namespace

std::filesystem::path make_private_folder(const std::filesystem::path& parent) {
  std::error_code error;
  std::filesystem::create_directories(parent, error);
  if (error) fail("cannot create {}: {}", parent.string(), error.message());
  std::filesystem::path folder = std::filesystem::absolute(parent) / "nybble-prefixes";
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_with_errno("create", folder);
  struct stat status {};
  if (lstat(folder.c_str(), &status) != 0) fail_with_errno("examine", folder);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
    fail("{} is not a folder that this user owns", folder.string());
  }
  if (chmod(folder.c_str(), S_IRWXU) != 0) fail_with_errno("restrict access to", folder);
  return folder;
}

EntryFiles::EntryFiles(std::filesystem::path folder, std::string_view model)
    : folder_(std::move(folder)),
      model_(root_hash(model)),
      name_start_(hex_of(std::span(model_).first(8)) + '-') {}

std::string EntryFiles::file_name(const EntryName& name) const {
  const BlockHash hash = root_hash({reinterpret_cast<const char*>(&name), sizeof name});
  return format_text("{}{}{}", name_start_, hex_of(std::span(hash).first(16)), kEntrySuffix);
}

size_t EntryFiles::file_bytes(const Extents& content) {
  size_t bytes = sizeof(EntryHeader);
  for (const std::span<std::byte> extent : content) bytes += extent.size();
  return bytes;
}

// The file's name is a checksum of the entry's.
std::optional<EntryName> EntryFiles::read_name(const std::string& file_name) const try {
  if (!file_name.starts_with(name_start_)) return std::nullopt;
  EntryHeader header{};
  if (!move_all(readv, File(folder_ / file_name, kReadFlags), header, {})) return std::nullopt;
  const EntryName& name = header.name;
  const bool is_sound = header.model == model_ && this->file_name(name) == file_name &&
                        name.group >= 0 && name.group <= kSnapshotGroup && name.num_tokens > 0 &&
                        name.num_tokens <= kKvBlockTokens;
  return is_sound ? std::optional(name) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

void EntryFiles::read(const EntryName& name, const Extents& content) const {
  const std::filesystem::path path = folder_ / file_name(name);
  const File file(path, kReadFlags);
  EntryHeader header{};
  if (file.size() != file_bytes(content) || !move_all(readv, file, header, content) ||
      header != EntryHeader{model_, name, checksum_of(content)}) {
    fail("{} is damaged", path.string());
  }
}

// Each writer gets a file of its own, so two cannot mix their bytes.
void EntryFiles::write(const EntryName& name, const Extents& content) const {
  const std::filesystem::path path = folder_ / file_name(name);
  EntryHeader header{model_, name, checksum_of(content)};
  unlink(path.c_str());
  const File file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR),
                  path);
  if (move_all(writev, file, header, content)) return;
  const int cause = errno;
  unlink(path.c_str());
  errno = cause;
  fail_with_errno("write", path);
}

}  // namespace nybble

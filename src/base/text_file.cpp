#include "base/text_file.h"

#include <fcntl.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.h"
#include "base/files.h"

namespace nybble {

std::string_view checked_text(std::string_view bytes, const std::string& source,
                              size_t first_line) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  const auto size = std::ssize(bytes);
  for (ptrdiff_t at = 0; at < size;) {
    utf8proc_int32_t code = data[at];
    const ptrdiff_t length = code < 0x80 ? 1 : utf8proc_iterate(data + at, size - at, &code);
    // UTF-16 with no mark can be valid UTF-8, but for its NULs.
    if (length < 0 || code == 0) {
      fail(
          "{} is not UTF-8 text: line {} has the byte 0x{:02X}; save it as UTF-8 rather than "
          "UTF-16 or a Windows code page, or convert it with iconv",
          source, first_line + std::count(data, data + at, '\n'), data[at]);
    }
    at += length;
  }
  return bytes;
}

std::string read_text_file(const std::filesystem::path& path, size_t max_bytes) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_with_errno("read", path);
  const File file(descriptor, path);
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) fail_with_errno("read", path);
    if (count > 0) bytes.append(buffer.data(), count);
    if (bytes.size() > max_bytes) {
      fail("{} is over the limit of {} bytes", path.string(), max_bytes);
    }
  }
  refuse_lfs_pointer(bytes, path.string());
  bytes.erase(0, bytes.size() - checked_text(bytes, path.string()).size());
  return bytes;
}

}  // namespace nybble

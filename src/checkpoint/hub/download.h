// Brings one file into the cache, resuming what an earlier attempt left.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/progress.h"
#include "checkpoint/hub/settings.h"

namespace nybble {

struct RemoteFile {
  std::string name;
  std::string path;  // on the endpoint
  std::string etag;  // the SHA-256 of a large file, or the Git id of a small one
  uint64_t size = 0;
};

// `blob` appears only once its size and hash are right. The caller holds its lock.
void download(const HubSettings& settings, const RemoteFile& file,
              const std::filesystem::path& blob, Progress& progress);

}  // namespace nybble

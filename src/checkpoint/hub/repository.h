// One revision of a model on the Hub, and the copying of its files into the cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/http.h"

namespace nybble {

class Repository {
 public:
  // Asks which commit the revision is at.
  Repository(const HubSettings& settings, const ModelCache& cache, std::string model,
             const std::string& revision);

  const std::string& commit() const { return commit_; }

  // Brings those of the files that the commit has into its snapshot.
  void fetch(const std::vector<std::string>& names) const;

 private:
  std::string path_of(const std::string& revision, const std::string& name) const;
  std::optional<RemoteFile> look_up(const std::string& name) const;
  [[noreturn]] void refuse(const HttpResponse& response, const std::string& what) const;

  const HubSettings& settings_;
  const ModelCache& cache_;
  std::string model_;
  std::string commit_;
};

}  // namespace nybble

// One revision of a model on the Hub, and the copying of its files into the cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/http.h"

namespace nybble {

// The Hub answered, and would not give the model. The message is whole, with the remedy.
class HubRefusal : public HubError {
 public:
  using HubError::HubError;
};

class Repository {
 public:
  // Finds the commit that the revision is at. `cached` is that of a complete copy, or empty. While
  // that copy is as good as what the Hub has, nothing is tried twice.
  Repository(const HubSettings& settings, const ModelCache& cache, std::string model,
             const std::string& revision, const std::string& cached);

  const std::string& commit() const { return commit_; }

  // Brings those of the files that the commit has into its snapshot. Returns those for which a
  // mirror answers 404 although it lists them.
  std::vector<std::string> fetch(const std::vector<std::string>& names);

  // The commit's files. Empty if the endpoint gives no list, as some mirrors do not.
  const std::vector<std::string>& files();

 private:
  std::string path_of(const std::string& revision, const std::string& name) const;
  // A HEAD, or a GET of a short answer into `body`.
  HttpResponse ask(const std::string& path, std::string* body = nullptr) const;
  RemoteFile describe(const std::string& name, const HttpResponse& response) const;
  void download_all(const std::vector<RemoteFile>& found) const;
  [[noreturn]] void refuse(const HttpResponse& response, const std::string& what) const;

  const HubSettings& settings_;
  const ModelCache& cache_;
  std::string model_;
  std::string commit_;
  bool can_fall_back_;
  std::optional<std::vector<std::string>> files_;
};

}  // namespace nybble

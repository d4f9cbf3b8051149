#include "checkpoint/hub/repository.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "checkpoint/parallel.h"

namespace nybble {
namespace {

constexpr int kConnections = 4;

// It becomes a file name.
bool is_safe_etag(std::string_view etag) {
  constexpr size_t kMaxBytes = 128;
  return !etag.empty() && etag.size() <= kMaxBytes &&
         std::all_of(etag.begin(), etag.end(),
                     [](unsigned char c) { return std::isalnum(c) != 0 || c == '-'; });
}

std::string linked_or_own(const HttpResponse& response, const char* linked, const char* own) {
  return response.header(response.headers.contains(linked) ? linked : own);
}

std::string etag_of(const HttpResponse& response) {
  std::string etag = linked_or_own(response, "x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

Repository::Repository(const HubSettings& settings, const ModelCache& cache, std::string model,
                       const std::string& revision)
    : settings_(settings), cache_(cache), model_(std::move(model)) {
  const HttpResponse response = send(settings_, {path_of(revision, "config.json")});
  if (response.status >= 400) refuse(response, "config.json at revision " + revision);
  commit_ = response.header("x-repo-commit");
  if (!is_commit(commit_)) throw NetworkError("the answer names no commit, so it is not the Hub's");
}

std::string Repository::path_of(const std::string& revision, const std::string& name) const {
  return format_text("/{}/resolve/{}/{}", model_, url_escape(revision), url_escape(name));
}

void Repository::refuse(const HttpResponse& response, const std::string& what) const {
  const std::string code = response.header("x-error-code");
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN" : "check your token";
  std::string advice = "check the name and the revision";
  if (code == "GatedRepo") {
    advice = format_text("it is gated: accept its terms on its page, and {}", token_advice);
  } else if (code == "EntryNotFound") {
    advice = "use a checkpoint in safetensors; GGUF is not supported";
  } else if (response.status == 401 || response.status == 403) {
    advice = format_text("check the name, and {} if the model is private or gated", token_advice);
  }
  fail("{} is no local folder, and {} answered with status {} for its {}; {}", model_,
       settings_.endpoint, response.status, what, advice);
}

std::optional<RemoteFile> Repository::look_up(const std::string& name) const {
  RemoteFile file{name, path_of(commit_, name)};
  const HttpResponse response = send(settings_, {file.path});
  if (response.status == 404) {
    // A mirror's bare 404 may only mean that it lacks the file.
    if (response.header("x-repo-commit") == commit_) cache_.record_absent(commit_, name);
    return std::nullopt;
  }
  if (response.status >= 400) refuse(response, name);

  file.etag = etag_of(response);
  const std::string size = linked_or_own(response, "x-linked-size", "content-length");
  const auto parsed = std::from_chars(size.data(), size.data() + size.size(), file.size);
  if (!is_safe_etag(file.etag) || parsed.ec != std::errc()) {
    fail("{} describes {} with the ETag \"{}\" and the size \"{}\", which are not both valid",
         settings_.endpoint, name, file.etag, size);
  }
  return file;
}

void Repository::fetch(const std::vector<std::string>& names) const {
  std::vector<RemoteFile> found(names.size());
  run_in_parallel(names.size(), kConnections, [&](size_t i) {
    if (path_exists(cache_.snapshot(commit_) / names[i])) return;
    if (!cache_.is_known_absent(commit_, names[i])) found[i] = look_up(names[i]).value_or(found[i]);
  });
  std::erase_if(found, [](const RemoteFile& file) { return file.name.empty(); });
  if (found.empty()) return;

  uint64_t total = 0;
  for (const RemoteFile& file : found) total += file.size;
  const std::string what =
      found.size() == 1 ? found[0].name : format_text("{} files", found.size());
  Progress progress(format_text("downloading {} of {}", what, model_), total);
  run_in_parallel(found.size(), kConnections, [&](size_t i) {
    const RemoteFile& file = found[i];
    const auto lock = cache_.lock_blob(file.etag);
    if (path_exists(cache_.blob(file.etag))) {
      progress.skip(file.size);
    } else {
      download(settings_, file, cache_.blob(file.etag), progress);
    }
    cache_.link(commit_, file.name, file.etag);
  });
}

}  // namespace nybble

#include "checkpoint/hub/repository.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/blanks.h"
#include "base/json.h"
#include "base/parallel.h"

namespace nybble {
namespace {

constexpr int kConnections = 4;
constexpr uint64_t kMaxHttpBytes = 50'000'000'000;  // The Hub serves larger files by Xet alone.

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
                       const std::string& revision, const std::string& cached)
    : settings_(settings),
      cache_(cache),
      model_(std::move(model)),
      can_fall_back_(!cached.empty()) {
  if (revision == cached) {  // A commit never changes.
    commit_ = cached;
    return;
  }
  const HttpResponse response = ask(path_of(revision, "config.json"));
  if (response.status >= 400) refuse(response, "config.json at revision " + revision);
  commit_ = response.header("x-repo-commit");
  if (!is_commit(commit_)) throw HubError("the answer names no commit, so it is not the Hub's");
  can_fall_back_ = commit_ == cached;
}

std::string Repository::path_of(const std::string& revision, const std::string& name) const {
  std::string path = format_text("/{}/resolve/{}", model_, url_escape(revision));
  for (const auto& segment : std::filesystem::path(name))
    path += '/' + url_escape(segment.string());
  return path;
}

HttpResponse Repository::ask(const std::string& path, std::string* body) const {
  HttpRequest request{.path = path, .hurried = can_fall_back_};
  if (body != nullptr) {
    request.receive = [&](long /*status*/, std::string_view bytes) {
      *body += bytes;
      if (body->size() > kMaxJsonBytes) throw HubError("its list of files has no end");
    };
  }
  for (Retries retries(settings_, settings_.endpoint + path);;) {
    try {
      if (body != nullptr) body->clear();
      return send(settings_, request);
    } catch (const TransientError& error) {
      if (can_fall_back_ || !retries.wait_after(error)) throw;
    }
  }
}

void Repository::refuse(const HttpResponse& response, const std::string& what) const {
  const std::string code = response.header("x-error-code");
  const char* token_advice = settings_.withholds_token ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"
                             : settings_.token.empty() ? "set HF_TOKEN"
                                                       : "check your token";
  std::string advice = "check the name and the revision";
  if (code == "GatedRepo") {
    advice = format_text("it is gated: accept its terms on its page, and {}", token_advice);
  } else if (code == "EntryNotFound") {
    advice = "use a whole checkpoint in safetensors; GGUF and LoRA adapters are not supported";
  } else if (response.status == 401 || response.status == 403) {
    advice = format_text("check the name, and {} if the model is private or gated", token_advice);
  }
  const std::string message =
      format_text("{} answered with status {} for {} of {}; {}", settings_.endpoint,
                  response.status, what, model_, advice);
  // The Hub knows the model, so a cached copy is not what was asked for.
  if (code == "RevisionNotFound" || code == "EntryNotFound") throw Error(message);
  throw HubRefusal(message);
}

RemoteFile Repository::describe(const std::string& name, const HttpResponse& response) const {
  if (response.status >= 400) refuse(response, name);
  RemoteFile file{name, path_of(commit_, name)};
  file.etag = etag_of(response);
  const std::string size = linked_or_own(response, "x-linked-size", "content-length");
  const auto parsed = std::from_chars(size.data(), size.data() + size.size(), file.size);
  if (!is_safe_etag(file.etag) || parsed.ec != std::errc()) {
    fail("{} describes {} with the ETag \"{}\" and the size \"{}\", which are not both valid",
         settings_.endpoint, name, file.etag, size);
  }
  if (file.size > kMaxHttpBytes && !path_exists(cache_.blob(file.etag))) {
    fail(
        "{} of {} has {}, and files over 50 GB come only by Xet, which is not supported; run `hf "
        "download {}` first, which fills the same cache",
        name, model_, describe_bytes(file.size), model_);
  }
  return file;
}

const std::vector<std::string>& Repository::files() {
  if (files_) return *files_;
  std::string body;
  const std::string path = format_text("/api/models/{}/revision/{}", model_, commit_);
  std::vector<std::string> names;
  if (ask(path, &body).status == 200 && trimmed(body).starts_with('{')) {
    for (const Json& file : Json::parse(body, settings_.endpoint + path)["siblings"].items()) {
      names.push_back(file["rfilename"].text());
    }
  }
  return files_.emplace(std::move(names));
}

std::vector<std::string> Repository::fetch(const std::vector<std::string>& names) {
  std::vector<std::string> wanted = names;
  std::erase_if(wanted, [&](const std::string& name) {
    return path_exists(cache_.snapshot(commit_) / name) || cache_.is_known_absent(commit_, name);
  });
  std::vector<HttpResponse> answers(wanted.size());
  run_in_parallel(wanted.size(), kConnections,
                  [&](size_t i) { answers[i] = ask(path_of(commit_, wanted[i])); });
  std::vector<RemoteFile> found;
  std::vector<std::string> withheld;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const std::string& name = wanted[i];
    if (answers[i].status != 404) {
      found.push_back(describe(name, answers[i]));
    } else if (answers[i].header("x-repo-commit") == commit_) {
      cache_.record_absent(commit_, name);
    } else if (std::find(files().begin(), files().end(), name) != files().end()) {
      withheld.push_back(name);  // A mirror's bare 404 may only mean that it lacks the file.
    }
  }
  if (!found.empty()) {
    can_fall_back_ = false;  // The cached copy was not whole after all.
    download_all(found);
  }
  return withheld;
}

void Repository::download_all(const std::vector<RemoteFile>& found) const {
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

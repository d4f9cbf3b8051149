#include "checkpoint/hub.h"

#include <optional>

#include "base/parallel.h"
#include "checkpoint_support.h"
#include "loopback_server.h"

namespace nybble::testing {
namespace {

using ::testing::Field;

constexpr const char* kShard = "model-00001-of-00001.safetensors";
// From sha256sum for the shard, and from git hash-object for the tokenizer.
constexpr const char* kShardHash =
    "3c65ea93424a9c362fec0e3a69ea36031e8a358441479dd665cc6110eabe7b08";
constexpr const char* kTokenizerHash = "0967ef424bce6791893e9a57bb952f80fd536e93";

std::string shard_content() {
  std::string content(300000, 0);
  for (size_t i = 0; i < content.size(); ++i) content[i] = static_cast<char>(i % 251);
  return content;
}

std::string index_naming(const std::string& shard) {
  return R"({"weight_map": {"w": ")" + shard + R"("}})";
}

// Like the Hub, it redirects a small file within its own origin and a large one to another host.
class Hub : public ::testing::Test {
 protected:
  Hub() {
    for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
                             "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
                             "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("HF_ENDPOINT", (hub_.url() + "/").c_str(), 1);
    setenv("no_proxy", "127.0.0.1", 1);
  }

  Reply answer_as_hub(const SeenRequest& request) {
    if (every_answer_) return *every_answer_;
    const std::string name = fs::path(request.path).filename();
    if (!files_.contains(name)) return {404, {{"X-Repo-Commit", commit_}}};
    if (request.path.starts_with("/small/")) return {200, {}, files_[name]};
    Reply reply{307, {{"X-Repo-Commit", commit_}, {"Location", "/small/" + name}}, "moved"};
    const std::string opaque_tag = std::to_string(std::hash<std::string>()(files_[name]));
    reply.headers["X-Linked-Etag"] =
        '"' + (etags_.contains(name) ? etags_[name] : opaque_tag) + '"';
    if (name == kShard) {
      reply.headers["Location"] = shard_location_;
      reply.headers["X-Linked-Size"] = std::to_string(files_[name].size());
    }
    return reply;
  }

  Reply answer_as_storage(const SeenRequest& request) const {
    const size_t first = honours_ranges_ ? request.first_byte : 0;
    Reply reply{first > 0 ? 206 : 200, {}, stored_.substr(first), hang_up_after_};
    reply.headers["Content-Range"] =
        format_text("bytes {}-{}/{}", first, stored_.size() - 1, stored_.size());
    return reply;
  }

  static fs::path resolve(HubOptions options = {}) {
    options.first_pause = {};
    options.check_configs = [](const fs::path& folder) {
      require_known_family(read_config(folder));
    };
    return resolve_model("a/b", options);
  }
  static std::string error() {
    return error_of([] { resolve(); });
  }
  static bool has_shard(const fs::path& snapshot) {
    return read_file(snapshot / kShard) == shard_content();
  }
  std::vector<size_t> requested_offsets() {
    std::vector<size_t> offsets;
    for (const SeenRequest& request : storage_.take_requests())
      offsets.push_back(request.first_byte);
    return offsets;
  }

  TempDir home_;
  fs::path cache_ = home_.path() / "hub/models--a--b";
  fs::path blob_ = cache_ / "blobs" / kShardHash;
  fs::path partial_ = blob_.string() + ".incomplete";

  std::string commit_ = std::string(40, 'c');
  Fields files_{{"config.json", small_config()},
                {"tokenizer.json", "{}\n"},
                {"model.safetensors.index.json", index_naming(kShard)},
                {kShard, shard_content()},
                {"pytorch_model.bin", "not needed"}};
  Fields etags_{{kShard, kShardHash}, {"tokenizer.json", kTokenizerHash}};
  std::optional<Reply> every_answer_;
  std::string stored_ = shard_content();
  size_t hang_up_after_ = std::string::npos;
  bool honours_ranges_ = true;

  LoopbackServer storage_{[this](const SeenRequest& seen) { return answer_as_storage(seen); }};
  std::string shard_location_ = storage_.url() + "/signed";
  LoopbackServer hub_{[this](const SeenRequest& seen) { return answer_as_hub(seen); }};
};

TEST_F(Hub, FillsTheStandardCacheOnce) {
  const fs::path snapshot = resolve();
  EXPECT_EQ(snapshot, cache_ / "snapshots" / commit_);
  EXPECT_TRUE(has_shard(snapshot));
  EXPECT_EQ(fs::read_symlink(snapshot / kShard), fs::path("../../blobs") / kShardHash);
  EXPECT_EQ(read_file(cache_ / "refs/main"), commit_);
  EXPECT_EQ(std::distance(fs::directory_iterator(snapshot), {}), 4);
  EXPECT_EQ(std::distance(fs::directory_iterator(cache_ / "blobs"), {}), 4);

  hub_.take_requests();
  EXPECT_EQ(resolve(), snapshot);
  EXPECT_THAT(hub_.take_requests(), Each(Field(&SeenRequest::path, Mentions("/config.json"))));
}

TEST_F(Hub, ANewCommitReusesBlobsAndConfigsAloneDoNotMoveTheRef) {
  const std::string first = commit_;
  resolve();
  commit_ = std::string(40, 'd');
  EXPECT_FALSE(fs::exists(resolve({.weights = false}) / kShard));
  EXPECT_EQ(read_file(cache_ / "refs/main"), first);
  EXPECT_TRUE(has_shard(resolve()));
  EXPECT_EQ(read_file(cache_ / "refs/main"), commit_);
  EXPECT_THAT(requested_offsets(), ElementsAre(0));
}

TEST_F(Hub, TakesARevisionAndAnotherCacheFolder) {
  setenv("HF_HUB_CACHE", (home_.path() / "other").c_str(), 1);
  resolve({.revision = "refs/pr/1"});
  EXPECT_EQ(hub_.take_requests().at(0).path, "/a/b/resolve/refs%2Fpr%2F1/config.json");
  EXPECT_EQ(read_file(home_.path() / "other/models--a--b/refs/refs/pr/1"), commit_);
}

TEST_F(Hub, TheTokenGoesToTheEndpointAlone) {
  write_file(home_.path() / "token", "from-file\r\n");
  resolve();
  EXPECT_THAT(hub_.take_requests(), Each(Field(&SeenRequest::authorization, "Bearer from-file")));
  EXPECT_THAT(storage_.take_requests(), ElementsAre(Field(&SeenRequest::authorization, "")));
  setenv("HF_TOKEN", "from-variable", 1);
  resolve();
  EXPECT_EQ(hub_.take_requests().at(0).authorization, "Bearer from-variable");
  setenv("HF_TOKEN", "secret\r\nX: y", 1);
  EXPECT_THAT(error(), AllOf(Mentions("HF_TOKEN"), Not(Mentions("secret"))));
}

TEST_F(Hub, OfflineModeMakesNoRequest) {
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_THAT(error(), Mentions("a/b", "HF_HUB_OFFLINE"));
  const fs::path snapshot = cache_ / "snapshots" / commit_;
  write_file(cache_ / "refs/main", commit_);
  write_file(snapshot / "config.json", small_config());
  EXPECT_THAT(error(), Mentions("lacks model.safetensors"));
  write_file(snapshot / "model.safetensors", "");
  EXPECT_EQ(resolve(), snapshot);
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(Hub, FallsBackToTheCacheWhenTheHubIsDown) {
  every_answer_ = Reply{0};
  EXPECT_THAT(error(), Mentions("not in the Hugging Face cache", "cannot be reached"));
  every_answer_.reset();
  const fs::path snapshot = resolve();
  for (const Reply& trouble : {Reply{0}, Reply{503}, Reply{200, {}, "a captive portal"}}) {
    every_answer_ = trouble;
    EXPECT_EQ(resolve(), snapshot);
  }
}

TEST_F(Hub, TriesAgainFiveTimesUnlessTheCacheHasTheModel) {
  every_answer_ = Reply{503};
  EXPECT_THAT(error(), Mentions("status 503"));
  EXPECT_EQ(hub_.take_requests().size(), 6U);
  every_answer_.reset();
  resolve();
  hub_.take_requests();
  every_answer_ = Reply{503};
  resolve();
  EXPECT_EQ(hub_.take_requests().size(), 1U);
}

TEST_F(Hub, ResumesAfterEachBrokenConnection) {
  hang_up_after_ = 70000;
  EXPECT_TRUE(has_shard(resolve()));
  EXPECT_THAT(requested_offsets(), ElementsAre(0, 70000, 140000, 210000, 280000));
}

TEST_F(Hub, ResumesWhatAnEarlierRunLeft) {
  hang_up_after_ = 1000;
  honours_ranges_ = false;
  EXPECT_THAT(error(), Mentions(kShard, "byte 1000 of 300000"));
  EXPECT_FALSE(fs::exists(blob_));
  EXPECT_FALSE(fs::exists(cache_ / "refs/main"));
  storage_.take_requests();
  hang_up_after_ = std::string::npos;
  honours_ranges_ = true;
  EXPECT_TRUE(has_shard(resolve()));
  EXPECT_THAT(requested_offsets(), ElementsAre(1000));
}

TEST_F(Hub, StartsAgainIfThePartIsDamagedOrRangesAreIgnored) {
  write_file(partial_, "garbage");
  EXPECT_TRUE(has_shard(resolve()));
  EXPECT_THAT(requested_offsets(), ElementsAre(7, 0));
  fs::remove(blob_);
  write_file(partial_, stored_.substr(0, 9));
  honours_ranges_ = false;
  EXPECT_TRUE(has_shard(resolve()));
  EXPECT_THAT(requested_offsets(), ElementsAre(9));
}

TEST_F(Hub, WrongContentNeverEntersTheCache) {
  stored_[12345] ^= 1;
  EXPECT_THAT(error(), Mentions(kShard, "damaged"));
  stored_ = shard_content() + "more";
  EXPECT_THAT(error(), Mentions(kShard, "more than the 300000 bytes"));
  EXPECT_FALSE(fs::exists(blob_));
  fs::remove_all(cache_);
  files_["tokenizer.json"] = "[]\n";
  EXPECT_THAT(error(), Mentions("tokenizer.json", "damaged"));
}

TEST_F(Hub, ConcurrentRunsDownloadAFileOnce) {
  run_in_parallel(3, 3, [&](size_t /*run*/) { EXPECT_TRUE(has_shard(resolve())); });
  EXPECT_THAT(requested_offsets(), ElementsAre(0));
}

TEST_F(Hub, NamesFromTheServerCannotLeaveTheCache) {
  etags_[kShard] = "../../../escaped";
  EXPECT_THAT(error(), Mentions("ETag", "escaped"));
  fs::remove_all(cache_);
  files_["model.safetensors.index.json"] = index_naming("../../../../escaped.safetensors");
  EXPECT_THAT(error(), Mentions("escaped.safetensors", "own folder"));
  fs::remove_all(cache_);
  commit_ = "../../../escaped";
  EXPECT_THAT(error(), Mentions("names no commit"));
  EXPECT_EQ(std::distance(fs::directory_iterator(home_.path()), {}), 1);
}

TEST_F(Hub, RedirectsAreLimited) {
  write_file(home_.path() / "local", shard_content());
  shard_location_ = "file://" + (home_.path() / "local").string();
  EXPECT_THAT(error(), Mentions("not HTTPS"));
  every_answer_ = Reply{302, {{"Location", "/again"}}};
  EXPECT_THAT(error(), Mentions("more than 10 times"));
}

TEST_F(Hub, RefusalsSayWhatToDo) {
  files_.erase(kShard);
  EXPECT_THAT(error(), Mentions("has no", kShard));
  fs::remove_all(cache_);
  files_[kShard] = shard_content();
  files_["config.json"] = small_config({{"model_type", R"("mamba")"}});
  EXPECT_THAT(error(), Mentions("mamba"));
  EXPECT_THAT(requested_offsets(), IsEmpty());
  every_answer_ = Reply{401, {{"X-Error-Code", "GatedRepo"}}};
  EXPECT_THAT(error(), Mentions("a/b", "accept its terms", "HF_TOKEN"));
  every_answer_ = Reply{404};
  EXPECT_THAT(error(), Mentions("a/b", "404", "check the name"));
}

TEST_F(Hub, FoldersAndMalformedIdsMakeNoRequest) {
  EXPECT_EQ(resolve_model(home_.path()), home_.path());
  for (const char* id : {"", "/no/such/folder", "./typo", "../a", "a/b/c", "a b", "a--b", "a?b"}) {
    EXPECT_THAT(error_of([&] { resolve_model(id); }), Mentions("neither a folder nor")) << id;
  }
  EXPECT_THAT(error_of([] { resolve({.revision = "../x"}); }), Mentions("revision"));
  write_file(home_.path() / "m.gguf", "GGUF");
  EXPECT_THAT(error_of([&] { resolve_model(home_.path() / "m.gguf"); }), Mentions("GGUF"));
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

}  // namespace
}  // namespace nybble::testing

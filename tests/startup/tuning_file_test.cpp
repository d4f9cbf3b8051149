#include "engine/startup/tuning_file.h"

#include <algorithm>
#include <fstream>

#include "base/files.h"
#include "base/log.h"
#include "kernels/open.h"
#include "support/test_support.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

const Problem kAttention = AttentionProblem{{24, 4, 256, 64, true, kFp8Kv}};
const Problem kDelta = GatedDeltaProblem{{16, 48}};

Timings sample_timings() {
  const Problem out = LinearProblem{{kFp8Weights, 6144, {5120}}, kResidualAdd};
  const Problem gate_up =
      LinearProblem{{kNvfp4A16Weights, 5120, {17408, 17408}, true}, kSwigluOutput};
  return {{kAttention.key(), {{1, {{"attention_decode", 10}, {"attention_wgmma", 30}}}}},
          {kDelta.key(), {{16, {{"gated_delta_chunked", 20}, {"gated_delta_recurrent", 25.5}}}}},
          {out.key(),
           {{2, {{"linear_wgmma", 15}}},
            {1024, {{"linear_cublaslt_fp8", 80.25}, {"linear_wgmma", 100}}}}},
          {gate_up.key(), {{8, {{"linear_wgmma", 40}}}}}};
}

class TuningFile : public ::testing::Test {
 protected:
  TuningFile() {
    set_log_level(LogLevel::warning);
    update_tuning_file(path_, key_, sample_timings());
    sample_ = MappedFile(path_).text();
    fs::remove(path_);
  }

  void write(const std::string& text) const { std::ofstream(path_) << text; }
  std::string sample_with(const std::string& old, const std::string& replacement) const {
    return std::string(sample_).replace(sample_.find(old), old.size(), replacement);
  }
  // The line that the log gets.
  std::string ignored() const {
    ::testing::internal::CaptureStderr();
    const Timings timings = read_tuning_file(path_, key_);
    std::string log = ::testing::internal::GetCapturedStderr();
    EXPECT_TRUE(timings.empty());
    EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 1) << log;
    EXPECT_THAT(log, AllOf(HasSubstr(path_.string()), HasSubstr("nybble tune")));
    return log;
  }

  testing::TempDir folder_;
  fs::path path_ = folder_.path() / "tuning.json";
  TuningKey key_{"Example GPU, sm_90, 132 multiprocessors", "13.0", "0123456789abcdef"};
  std::string sample_;
};

TEST_F(TuningFile, IsReadAsItWasWritten) {
  update_tuning_file(path_, key_, sample_timings());
  EXPECT_THAT(sample_, HasSubstr(R"("linear FP8 W8A8 5120x6144 add_f32")"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
  EXPECT_EQ(read_tuning_file(path_, key_), sample_timings());
  write("\xEF\xBB\xBF" + sample_with("{\n", "{\r\n\"a later key\": 1,\r\n"));
  EXPECT_EQ(read_tuning_file(path_, key_), sample_timings());
}

TEST_F(TuningFile, AStaleOneIsIgnoredWithOneLine) {
  write(sample_with("Example", "Other"));
  EXPECT_THAT(ignored(), HasSubstr("device is \"Other"));
  write(sample_with("13.0", "12.8"));
  EXPECT_THAT(ignored(), HasSubstr("driver is \"12.8\", and now \"13.0\""));
  write(sample_with("0123", "3210"));
  EXPECT_THAT(ignored(), HasSubstr("build is"));
}

TEST_F(TuningFile, ADamagedOneIsIgnoredWithOneLine) {
  for (size_t size = 0; size + 2 < sample_.size(); size += 37) {
    write(sample_.substr(0, size));
    ignored();
  }
  for (const auto& [old, replacement] : {std::pair{"80.25", "-1"},
                                         {"80.25", "\"fast\""},
                                         {"80.25", "1e999"},
                                         {"\"1024\"", "\"0\""},
                                         {"\"1024\"", "\"99999999999\""},
                                         {"\"1024\"", "\"1k\\n\""},
                                         {"microseconds", "seconds"}}) {
    write(sample_with(old, replacement));
    ignored();
  }
  fs::remove(path_);
  fs::create_directory(path_);
  ignored();
}

TEST_F(TuningFile, AnUpdateKeepsOtherProblemsUnlessTheyAreStale) {
  const Timings update{{kDelta.key(), {{16, {{"a", 1}}}, {32, {{"b", 2}}}}}};
  write(sample_);
  update_tuning_file(path_, key_, update);
  Timings expected = sample_timings();
  expected[kDelta.key()] = update.begin()->second;
  EXPECT_EQ(read_tuning_file(path_, key_), expected);

  key_.driver = "13.1";
  update_tuning_file(path_, key_, update);
  EXPECT_EQ(read_tuning_file(path_, key_), update);
}

TEST_F(TuningFile, AReaderOfTheOldFileIsNotDisturbedAndAFailureLeavesNothing) {
  write(sample_);
  const MappedFile old(path_);
  update_tuning_file(path_, key_, {{"another", {{1, {{"a", 1}}}}}});
  EXPECT_EQ(old.text(), sample_);

  fs::remove(path_);
  fs::create_directory(path_);
  EXPECT_THAT(error_of([&] { update_tuning_file(path_, key_, {}); }), HasSubstr("cannot replace"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
}

TEST_F(TuningFile, TheBuildKeyFollowsEveryFile) {
  const std::array files{fs::path("/proc/self/exe"), path_};
  write("a kernel");
  const std::string before = fingerprint(files);
  write("b kernel");
  EXPECT_NE(fingerprint(files), before);
  write("a kernel");
  EXPECT_EQ(fingerprint(files), before);
  EXPECT_EQ(program_files(DeviceKind::cuda).back().filename(), "libnybble_cuda.so");
}

}  // namespace
}  // namespace nybble

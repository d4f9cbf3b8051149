// nybble quantize
#include <csignal>

#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/writer/nvfp4_export.h"
#include "cli/command.h"
#include "cli/output.h"
#include "engine/startup/model_spec.h"
#include "text/tokenizer.h"

namespace nybble::cli {
namespace {

volatile std::sig_atomic_t stop_signal = 0;

// From now on a signal ends the export at the next tensor, which lets it clean up.
void defer_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto previous = std::signal(number, [](int received) { stop_signal = received; });
    if (previous == SIG_IGN) std::signal(number, SIG_IGN);  // as under nohup
  }
  // A limit on file sizes then fails the write, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
}

class Quantize : public Command {
 public:
  Quantize() : Command("quantize", "Write an NVFP4 checkpoint from a 16-bit one") {}

  std::vector<Flag> flags() override {
    return {text_flag("MODEL", "NAME", "A folder or a Hugging Face id", model_),
            text_flag("OUT", "FOLDER", "A new or empty folder", out_),
            text_flag("--revision", "NAME", "A branch, tag or commit on the Hub", revision_)};
  }

  int run() override {
    if (model_.empty() || out_.empty()) {
      fail("{} is missing; use nybble quantize MODEL OUT", model_.empty() ? "MODEL" : "OUT");
    }
    try {
      quantize();
    } catch (const Error& error) {
      if (stop_signal == 0) throw;
      log_line(LogLevel::error, error.what());
      return 128 + stop_signal;
    }
    return 0;
  }

 private:
  void quantize() const {
    OutputFolder out(out_);  // first, so that a folder which is taken costs no download
    const EngineOptions options{.model = model_,
                                .revision = revision_,
                                .quantize_nvfp4 = true,
                                .speculation = {Speculation::none},
                                .images = {.enabled = false}};
    const auto source = fetch_model(options, companion_files());
    const ModelSpec spec(source, options);
    spec.check_tensors();
    if (find_tokenizer_file(source).empty()) {
      log_warning("{} has no tokenizer.json, so {} will need --tokenizer", model_, out_);
    }
    defer_signals();
    const ExportSummary summary =
        export_nvfp4(spec.checkpoint(), spec.graph().matrices(), source, out, version(), [&] {
          if (stop_signal != 0) fail("interrupted; nothing was kept in {}", out_);
        });
    print_line("Wrote {}: {} matrices in NVFP4, {} in place of {}", safe_for_terminal(out_),
               summary.quantized_matrices, describe_bytes(summary.written_bytes),
               describe_bytes(summary.source_bytes));
  }

  std::string model_;
  std::string out_;
  std::string revision_ = "main";
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace nybble::cli

#include "server/generation.h"

#include <optional>
#include <utility>

#include "core/log.h"
#include "server/mailbox.h"

namespace nybble::server {
namespace {

class GenerationReply : public Reply {
 public:
  GenerationReply(Engine& engine, std::unique_ptr<ReplyWriter> writer, bool stream, Wake wake)
      : engine_(engine),
        writer_(std::move(writer)),
        stream_(stream),
        mailbox_(std::make_shared<Mailbox>(std::move(wake))) {}

  ~GenerationReply() override {
    mailbox_->close(stopping_error());
    for (size_t choice = 0; choice < ids_.size(); ++choice) {
      if (totals_[choice].finish == FinishReason::none) engine_.cancel(ids_[choice]);
    }
  }

  void submit(Request request, const Metrics& metrics,
              std::chrono::steady_clock::time_point arrival) {
    UpdateHandler handler = metrics.recording(
        request.prompt.size(), arrival, [mailbox = mailbox_, choice = ids_.size()](Update update) {
          mailbox->put(choice, std::move(update));
        });
    totals_.emplace_back();
    ids_.push_back(engine_.submit(std::move(request), std::move(handler)));
  }

  std::optional<HttpResponse> poll() override {
    Mail mail = mailbox_->take();
    for (const auto& [choice, update] : mail.updates) {
      totals_[choice].finish = update.finish;
      if (update.finish != FinishReason::none) ++finished_;
    }
    if (done()) mail.error.reset();
    if (mail.error && mail.error->status() == 500) {
      log_warning("a request failed: {}", mail.error->what());
    }
    return stream_ ? next_events(mail) : whole_when_done(mail);
  }

  void interrupt() override { mailbox_->close(stopping_error()); }

 private:
  bool done() const { return finished_ == ids_.size(); }

  std::optional<HttpResponse> whole_when_done(Mail& mail) {
    if (mail.error) return error_response(*mail.error, writer_->error_format());
    for (auto& [choice, update] : mail.updates) join(totals_[choice], std::move(update));
    if (!done()) return std::nullopt;
    return json_response(writer_->whole(totals_));
  }

  std::optional<HttpResponse> next_events(const Mail& mail) {
    HttpResponse piece{.more = !done() && !mail.error};
    for (const auto& [choice, update] : mail.updates) piece.body += writer_->events(choice, update);
    if (mail.error) piece.body += writer_->failure(*mail.error);
    if (done()) piece.body += writer_->closing();
    if (!std::exchange(started_, true)) {
      piece.headers = {{"Content-Type", "text/event-stream; charset=utf-8"},
                       {"Cache-Control", "no-cache"}};
    } else if (piece.body.empty() && piece.more) {
      return std::nullopt;
    }
    return piece;
  }

  Engine& engine_;
  std::unique_ptr<ReplyWriter> writer_;
  bool stream_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<RequestId> ids_;
  std::vector<Update> totals_;  // of a stream, only the finish reasons
  size_t finished_ = 0;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<Reply> start_generation(Engine& engine, const Metrics& metrics,
                                        GenerationJob generation, Wake wake) {
  auto reply = std::make_unique<GenerationReply>(engine, std::move(generation.writer),
                                                 generation.stream, std::move(wake));
  for (Request& request : generation.choices) {
    reply->submit(std::move(request), metrics, generation.arrival);
  }
  return reply;
}

}  // namespace nybble::server

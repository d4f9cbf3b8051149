#include "server/mailbox.h"

namespace nybble::server {

void Mailbox::put(size_t choice, Update update) {
  const std::lock_guard lock(mutex_);
  if (!wake_) return;
  if (mail_.updates.empty()) wake_();
  if (update.finish == FinishReason::error) {
    return close_locked({update.request_at_fault ? 400 : 500, update.error});
  }
  mail_.tokens += update.tokens.size();
  mail_.updates.emplace_back(choice, std::move(update));
  if (mail_.tokens > kMaxUnreadTokens) {
    close_locked({408, format_text("the client fell {} tokens behind", kMaxUnreadTokens)});
  }
}

void Mailbox::close(ApiError reason) {
  const std::lock_guard lock(mutex_);
  if (wake_) close_locked(std::move(reason));
}

Mail Mailbox::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(mail_, {});
}

void Mailbox::close_locked(ApiError reason) {
  wake_ = nullptr;
  mail_.error = std::move(reason);
}

}  // namespace nybble::server

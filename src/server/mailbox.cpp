#include "server/mailbox.h"

#include <new>

namespace nybble::server {

void Mailbox::put(size_t choice, RequestOutput update) {
  const std::lock_guard lock(mutex_);
  if (!wake_) return;
  if (mail_.updates.empty()) wake_();
  if (update.finish == FinishReason::error) {
    return close_locked({update.request_at_fault ? 400 : 500, update.error});
  }
  try {
    if (screen_) screen_(update);
    mail_.tokens += update.tokens.size();
    mail_.updates.emplace_back(choice, std::move(update));
  } catch (const ApiError& error) {
    return close_locked(error);
  } catch (const std::bad_alloc&) {
    return close_locked(memory_error());
  }
  if (mail_.tokens > kMaxUnreadTokens) {
    close_locked({408, format_text("the client fell {} tokens behind", kMaxUnreadTokens)});
  }
}

void Mailbox::close(ApiError reason) {
  const std::lock_guard lock(mutex_);
  if (wake_) close_locked(std::move(reason));
}

void Mailbox::discard() {
  const std::lock_guard lock(mutex_);
  wake_ = nullptr;
  mail_.updates.clear();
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

#include "engine/ranks/joined_backend.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/ranks/rank_group.h"

namespace nybble {
namespace {

using RankArenas = std::vector<std::vector<std::span<std::byte>>>;

// Selects the rank's device for the calling thread.
Backend& bound(const RankGroup& group, int rank) {
  group.backend(rank).bind_thread();
  return group.backend(rank);
}

int owner_of(const RankArenas& arenas, const void* to, const void* from) {
  for (int rank = 0; rank < std::ssize(arenas); ++rank) {
    for (const std::span<std::byte> arena : arenas[rank]) {
      const auto holds = [&](const void* address) {
        return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena.data()) <
               arena.size();
      };
      if (holds(to) || holds(from)) return rank;
    }
  }
  throw std::logic_error("a copy names no rank's memory");
}

struct JoinedEvent final : Event {
  explicit JoinedEvent(const RankGroup& ranks) : group(ranks) {}

  void record() override {
    for (int rank = 0; rank < group.size(); ++rank) {
      bound(group, rank);
      of[rank]->record();
    }
  }
  void wait() override {
    for (const std::unique_ptr<Event>& event : of) event->wait();
  }
  bool has_passed() override {
    return std::ranges::all_of(of, [](const auto& event) { return event->has_passed(); });
  }

  const RankGroup& group;
  std::vector<std::unique_ptr<Event>> of;
};

class JoinedStream final : public CopyStream {
 public:
  JoinedStream(const RankGroup& group, const RankArenas& arenas) : group_(group), arenas_(arenas) {
    for (int rank = 0; rank < group.size(); ++rank)
      streams_.push_back(bound(group, rank).make_copy_stream());
  }
  // A stream waits for its copies as it closes.
  ~JoinedStream() override {
    if (!group_.is_stuck()) return;
    // NOLINTNEXTLINE(bugprone-unused-return-value)
    for (std::unique_ptr<CopyStream>& stream : streams_) static_cast<void>(stream.release());
  }

  void copy(void* to, const void* from, size_t bytes) override {
    stream(owner_of(arenas_, to, from)).copy(to, from, bytes);
  }
  std::unique_ptr<Event> make_event() override {
    auto event = std::make_unique<JoinedEvent>(group_);
    for (int rank = 0; rank < group_.size(); ++rank) event->of.push_back(stream(rank).make_event());
    return event;
  }
  void wait_for(Event& event) override {
    for (int rank = 0; rank < group_.size(); ++rank)
      stream(rank).wait_for(*static_cast<JoinedEvent&>(event).of[rank]);
  }

 private:
  CopyStream& stream(int rank) {
    bound(group_, rank);
    return *streams_[rank];
  }

  const RankGroup& group_;
  const RankArenas& arenas_;
  std::vector<std::unique_ptr<CopyStream>> streams_;
};

class JoinedBackend final : public Backend {
 public:
  JoinedBackend(RankGroup& group, RankArenas arenas) : group_(group), arenas_(std::move(arenas)) {}

  const DeviceInfo& device() const override { return group_.backend(0).device(); }
  bool is_asynchronous() const override { return group_.backend(0).is_asynchronous(); }
  size_t free_bytes() override { return bound(group_, 0).free_bytes(); }
  DeviceMemory allocate(size_t bytes) override { return bound(group_, 0).allocate(bytes); }
  DeviceMemory allocate_mapped(size_t bytes) override {
    return bound(group_, 0).allocate_mapped(bytes);
  }

  void copy(void* to, const void* from, size_t bytes) override {
    bound(group_, owner_of(arenas_, to, from)).copy(to, from, bytes);
  }
  void synchronize() override {
    group_.run([&group = group_](int rank) { group.backend(rank).synchronize(); });
  }
  std::unique_ptr<Event> make_event() override {
    auto event = std::make_unique<JoinedEvent>(group_);
    for (int rank = 0; rank < group_.size(); ++rank)
      event->of.push_back(bound(group_, rank).make_event());
    return event;
  }
  std::unique_ptr<CopyStream> make_copy_stream() override {
    return std::make_unique<JoinedStream>(group_, arenas_);
  }
  void wait_for(Event& event) override {
    for (int rank = 0; rank < group_.size() && !group_.is_stuck(); ++rank)
      bound(group_, rank).wait_for(*static_cast<JoinedEvent&>(event).of[rank]);
  }

  void upload(void* /*device*/, const void* /*host*/, size_t /*bytes*/) override { refuse(); }
  void download(void* /*host*/, const void* /*device*/, size_t /*bytes*/) override { refuse(); }
  void fill(void* /*device*/, int /*byte*/, size_t /*bytes*/) override { refuse(); }
  const std::vector<NamedLauncher>& launchers() const override { refuse(); }
  DeviceLimits measure_limits() override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    throw std::logic_error("that call needs one rank's back end");
  }
  void write_layout(const HostWeight& /*weight*/, Layout /*layout*/, void* /*destination*/,
                    Workspace /*scratch*/) override {
    refuse();
  }

  RankGroup& group_;
  RankArenas arenas_;
};

}  // namespace

std::unique_ptr<Backend> join_backends(RankGroup& group, RankArenas arenas) {
  return std::make_unique<JoinedBackend>(group, std::move(arenas));
}

}  // namespace nybble

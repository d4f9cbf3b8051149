#include "engine/ranks/rank_group.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/log.h"
#include "engine/ranks/link_check.h"
#include "engine/ranks/rank_devices.h"

namespace nybble {
namespace {

// On a card that ranks share, a graph's kernels wait for those of the others' graphs. So no thread
// may make a call that waits for the whole card until all of the graphs have been launched.
class GraphInStep final : public CapturedGraph {
 public:
  GraphInStep(std::unique_ptr<CapturedGraph> graph, Communicator& peers)
      : graph_(std::move(graph)), peers_(peers) {}

  void replay() override {
    peers_.meet();
    graph_->replay();
    peers_.meet();
  }

 private:
  std::unique_ptr<CapturedGraph> graph_;
  Communicator& peers_;
};

}  // namespace

RankGroup::RankGroup(std::span<Backend* const> ranks, double timeout_seconds)
    : ranks_(ranks.begin(), ranks.end()),
      communicators_(ranks.size()),
      threads_(ranks, timeout_seconds) {}

void RankGroup::run(RankThreads::Task task, double share_of_timeout) {
  try {
    threads_.run(std::move(task), share_of_timeout);
  } catch (const Error&) {
    if (library_ != nullptr && !std::exchange(abandoned_, true)) library_->abandon();
    throw;
  }
}

void RankGroup::drain() {
  if (is_stuck()) return;
  try {
    run([this](int rank) { backend(rank).synchronize(); });
  } catch (const Error&) {
    return;  // A device that has failed runs nothing more, and is_stuck() covers one that hangs.
  }
}

void RankGroup::connect(const EngineOptions& options) {
  const bool on_cpu = ranks_.front()->device().kind == DeviceKind::cpu;
  const MailPath wanted = on_cpu ? MailPath::host : options.parallel.path;
  std::string fault = "the cards cannot write each other's memory";
  const bool reaches = wanted != MailPath::host && reach_peers();
  if (reaches) fault = try_path(true, options.graphs);
  description_ = "peer memory";
  if (!fault.empty()) {
    if (wanted == MailPath::peer)
      fail("--all-reduce-path peer cannot be used: {}; leave the flag out", fault);
    if (reaches) {
      log_warning("peer memory failed its check, so ranks meet in host memory: {}", fault);
      setenv("NCCL_P2P_DISABLE", "1", /*overwrite=*/0);  // It would take the same road.
    }
    if (fault = try_path(false, options.graphs); !fault.empty()) {
      fail(
          "the ranks cannot exchange results: {}. Please report this; --tensor-parallel-size 1 "
          "needs none",
          fault);
    }
    description_ = on_cpu ? "host memory" : "pinned host memory";
  }
  const auto forces_one_shot = [](const std::string& flag) {
    return flag.ends_with(kOneShotKernel);
  };
  // NCCL refuses two ranks on one card.
  if (ranks_per_device(ranks_) == 1 && !on_cpu &&
      std::ranges::none_of(options.forced_kernels, forces_one_shot))
    add_library();
  ranks_.front()->bind_thread();
}

bool RankGroup::reach_peers() const {
  return std::ranges::all_of(ranks_, [&](Backend* rank) {
    rank->bind_thread();
    return std::ranges::all_of(
        ranks_, [&](const Backend* other) { return rank->reach(other->device_index()); });
  });
}

void RankGroup::lay_mailboxes(bool on_peers) {
  threads_.set_alarm(nullptr);
  memory_.clear();
  const auto pinned = [&](size_t bytes) {
    std::byte* memory = memory_.emplace_back(ranks_.front()->allocate_mapped(bytes)).get();
    if (memory == nullptr)
      fail("cannot pin {} KiB of host memory; close other programs", bytes >> 10);
    std::fill_n(memory, bytes, std::byte{});
    return memory;
  };
  const auto on_device = [&](Backend& rank, DeviceMemory memory, size_t bytes) {
    rank.fill(memory.get(), 0, bytes);
    rank.synchronize();
    return memory_.emplace_back(std::move(memory)).get();
  };
  ranks_.front()->bind_thread();
  auto* alarm = reinterpret_cast<Alarm*>(pinned(sizeof(Alarm)));
  const size_t bytes = size() * kMailboxBytes;
  std::vector<std::byte*> boxes(size(), on_peers ? nullptr : pinned(bytes));
  const DeviceInfo& device = ranks_.front()->device();
  const int sharers = device.kind == DeviceKind::cpu ? 1 : ranks_per_device(ranks_);
  for (int rank = 0; rank < size(); ++rank) {
    Backend& own = backend(rank);
    own.bind_thread();
    if (on_peers) boxes[rank] = on_device(own, own.allocate_for_peers(bytes), bytes);
    constexpr size_t kRoundsBytes = kMailLanes * sizeof(uint32_t);
    std::byte* rounds = on_device(own, own.allocate(kRoundsBytes), kRoundsBytes);
    Communicator& peers = communicators_[rank] = {};
    peers.mail = {.rank = rank,
                  .size = size(),
                  .sources = boxes[rank],
                  .rounds = reinterpret_cast<uint32_t*>(rounds),
                  .alarm = alarm};
    peers.meet = [this, rank] { threads_.meet(rank); };
    if (sharers == 1) continue;
    // Kernels that wait leave most of the card to the rank that they wait for.
    peers.mail.lanes = std::clamp(device.num_sms / (4 * sharers), 1, kMailLanes);
    peers.hold_next_kernel = [&own] { own.barrier(); };
    peers.takes_turns = true;
  }
  for (int rank = 0; rank < size(); ++rank) {
    std::byte** target = communicators_[rank].mail.targets;
    for (int other = 0; other < size(); ++other) {
      if (on_peers ? other != rank : other == rank) *target++ = boxes[other] + rank * kMailboxBytes;
    }
  }
  threads_.set_alarm(alarm);
}

// Some drivers offer peer access and then lose the writes, so a check may also run out of time.
std::string RankGroup::try_path(bool on_peers, bool graphs) {
  try {
    lay_mailboxes(on_peers);
    const bool on_cpu = ranks_.front()->device().kind == DeviceKind::cpu;
    check_links(*this, on_cpu ? AllReduceArgs::kOp : kOneShotKernel, graphs);
    return {};
  } catch (const Error& error) {
    drain();
    if (is_stuck()) throw;
    return error.what();
  }
}

void RankGroup::add_library() {
  // It would otherwise connect and allocate at first use, while other ranks' kernels wait.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  try {
    library_ = std::make_unique<CollectiveLibrary>(ranks_);
  } catch (const Error& error) {
    log_info("long prompts take the one-shot all-reduce too, which is slower: {}", error.what());
    return;
  }
  for (int rank = 0; rank < size(); ++rank) {
    communicators_[rank].library_sum = [this, rank](void* values, size_t count) {
      library_->sum(rank, values, count);
    };
  }
  try {
    check_links(*this, kLibraryKernel, /*graphs=*/false);
  } catch (const Error& error) {
    fail("{} failed its check: {}. To do without it, start again with --kernel all_reduce={}",
         library_->name(), error.what(), kOneShotKernel);
  }
  description_ += format_text(", and {} for large messages", library_->name());
}

std::unique_ptr<CapturedGraph> capture_with_peers(Backend& backend, Communicator* peers,
                                                  const std::function<void()>& work) {
  if (peers == nullptr || !peers->shares_card()) return backend.capture(work);
  peers->takes_turns = false;  // The host takes no part in a replay.
  std::unique_ptr<CapturedGraph> graph = backend.capture(work);
  peers->takes_turns = true;
  return graph ? std::make_unique<GraphInStep>(std::move(graph), *peers) : nullptr;
}

}  // namespace nybble

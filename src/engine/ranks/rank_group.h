// The ranks of one model: their threads, and the mailboxes and the library that connect them.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/collective_library.h"
#include "engine/options.h"
#include "engine/ranks/rank_threads.h"

namespace nybble {

inline constexpr std::string_view kOneShotKernel = "all_reduce_one_shot";
inline constexpr std::string_view kLibraryKernel = "all_reduce_nccl";

class RankGroup {
 public:
  // The back ends outlive it.
  RankGroup(std::span<Backend* const> ranks, double timeout_seconds);

  // Sets up the best path that gives the host's sums, and the library if it can be had. Throws if
  // there is no such path.
  void connect(const EngineOptions& options);
  // Such as "pinned host memory, and NCCL 2.27.7 for large messages".
  const std::string& description() const { return description_; }
  bool has_library() const { return library_ != nullptr; }

  int size() const { return static_cast<int>(ranks_.size()); }
  Backend& backend(int rank) const { return *ranks_[rank]; }
  Communicator& communicator(int rank) { return communicators_[rank]; }
  RankThreads& threads() { return threads_; }
  // As RankThreads::run, for work that may leave the library's kernels waiting.
  void run(RankThreads::Task task, double share_of_timeout = 1);
  // Waits, for a bounded time, until no kernel can touch another rank's memory. It does not throw.
  void drain();
  // Whether a device may never finish its work, so that freeing its memory could hang.
  bool is_stuck() const { return threads_.is_stuck() || abandoned_; }

 private:
  bool reach_peers() const;
  void lay_mailboxes(bool on_peers);
  std::string try_path(bool on_peers, bool graphs);
  void add_library();

  std::vector<Backend*> ranks_;
  std::vector<DeviceMemory> memory_;
  std::vector<Communicator> communicators_;
  std::unique_ptr<CollectiveLibrary> library_;
  std::string description_;
  bool abandoned_ = false;
  RankThreads threads_;
};

// Backend::capture for work that has collectives. `peers` may be null.
std::unique_ptr<CapturedGraph> capture_with_peers(Backend& backend, Communicator* peers,
                                                  const std::function<void()>& work);

}  // namespace nybble

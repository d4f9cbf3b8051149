#include "engine/ranks/link_check.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "engine/ranks/rank_group.h"

namespace nybble {
namespace {

// A check takes milliseconds, once the driver has loaded its kernels.
constexpr double kCheckShareOfTimeout = 0.125;

struct MessageSize {
  int num_tokens;
  int width;

  size_t count() const { return size_t{1} * num_tokens * width; }
};
// One row, rows that are wider than a lane, and on a GPU more rows than a round takes.
constexpr MessageSize kCheckedSizes[] = {{1, 5120}, {3, 20008}, {200, 5120}};

// Small whole numbers, whose sums even BF16 holds exactly.
float checked_term(int pass, int rank, size_t index) {
  return static_cast<float>(static_cast<int>(mix_bits(pass * kMaxRanks + rank, index) % 31) - 15);
}

// Allocating and freeing may wait for a whole card, so that is done while no rank runs.
struct LinkBuffers {
  struct OfRank {
    DeviceMemory branch;
    DeviceMemory residual;
    DeviceMemory workspace;
    std::unique_ptr<CapturedGraph> graph;
  };

  LinkBuffers(RankGroup& ranks, std::string_view kernel, size_t count)
      : group(ranks), kernel(kernel), bytes(count * sizeof(float)) {
    for (int rank = 0; rank < group.size(); ++rank) {
      Backend& backend = group.backend(rank);
      backend.bind_thread();
      of.push_back({backend.allocate(bytes), backend.allocate(bytes), backend.allocate(bytes)});
    }
  }

  float* branch(int rank) const { return reinterpret_cast<float*>(of[rank].branch.get()); }
  float* residual(int rank) const { return reinterpret_cast<float*>(of[rank].residual.get()); }

  void launch(int rank, std::string_view name, const OpArgs& args) const {
    const Launcher* launcher = group.backend(rank).find_launcher(name);
    if (launcher == nullptr) fail("this build lacks the kernel {}", name);
    (*launcher)(args, {of[rank].workspace.get(), bytes});
  }
  void sum(int rank, MessageSize size) const {
    launch(rank, kernel,
           AllReduceArgs{&group.communicator(rank), branch(rank), OutputType::f32, residual(rank),
                         false, size.num_tokens, size.width, size.width});
  }
  // False on a device that has no graphs.
  bool capture(int rank, const std::function<void()>& work) {
    of[rank].graph = capture_with_peers(group.backend(rank), &group.communicator(rank), work);
    group.communicator(rank).meet();
    return of[rank].graph != nullptr;
  }

  RankGroup& group;
  std::string_view kernel;
  size_t bytes;
  std::vector<OfRank> of;
};

// The branch is summed into the residual, and then gathered in place.
void check_pass(LinkBuffers& buffers, int rank, MessageSize size, int pass, bool replays) {
  Backend& backend = buffers.group.backend(rank);
  const int ranks = buffers.group.size();
  std::vector<float> values(size.count());
  const size_t bytes = std::span(values).size_bytes();
  for (size_t at = 0; at < values.size(); ++at) values[at] = checked_term(pass, rank, at);
  backend.upload(buffers.branch(rank), values.data(), bytes);
  backend.fill(buffers.residual(rank), 0, bytes);
  const AllGatherArgs gather{&buffers.group.communicator(rank),
                             buffers.branch(rank),
                             size.num_tokens,
                             size.width,
                             size.width,
                             {rank, ranks},
                             64};
  const auto work = [&] {
    buffers.sum(rank, size);
    buffers.launch(rank, AllGatherArgs::kOp, gather);
  };
  if (replays && buffers.capture(rank, work)) {
    buffers.of[rank].graph->replay();
  } else {
    work();
  }

  const auto expect = [&](std::string_view name, size_t at, float wanted) {
    if (values[at] == wanted) return;
    fail("{} gave {} for element {} of {} x {}, and the host {}", name, values[at], at,
         size.num_tokens, size.width, wanted);
  };
  backend.download(values.data(), buffers.residual(rank), bytes);
  for (size_t at = 0; at < values.size(); ++at) {
    float sum = 0;
    for (int other = 0; other < ranks; ++other) sum += checked_term(pass, other, at);
    expect(buffers.kernel, at, sum);
  }
  backend.download(values.data(), buffers.branch(rank), bytes);
  for (int other = 0; other < ranks; ++other) {
    const Slice columns = gather.columns_of(other);
    for (size_t row = 0; row < values.size(); row += size.width) {
      for (size_t at = row + columns.first; at < row + columns.end(); ++at)
        expect(AllGatherArgs::kOp, at, checked_term(pass, other, at));
    }
  }
  buffers.group.communicator(rank).meet();
}

}  // namespace

void check_links(RankGroup& group, std::string_view kernel, bool graphs) {
  const bool on_cpu = group.backend(0).device().kind == DeviceKind::cpu;
  const auto sizes = std::span(kCheckedSizes).first(on_cpu ? 2 : 3);
  const auto buffers = std::make_shared<LinkBuffers>(group, kernel, sizes.back().count());
  const auto check = [buffers, sizes, graphs](int rank) {
    Communicator& peers = buffers->group.communicator(rank);
    // The driver loads the kernels now, while none of them waits.
    peers.is_alone = true;
    buffers->sum(rank, sizes.front());
    buffers->launch(rank, AllGatherArgs::kOp,
                    AllGatherArgs{&peers, buffers->branch(rank), 1, 64, 64, {0, 2}, 32});
    buffers->group.backend(rank).synchronize();
    peers.is_alone = false;
    peers.meet();
    int pass = 0;
    for (const MessageSize size : sizes) {
      check_pass(*buffers, rank, size, pass++, false);
      if (graphs) check_pass(*buffers, rank, size, pass++, true);
    }
  };
  try {
    // The library has much more code to load, and there is no other path to try after it.
    group.run(check, on_cpu || kernel == kLibraryKernel ? 1 : kCheckShareOfTimeout);
  } catch (const Error&) {
    // Freeing would wait for the device.
    if (group.is_stuck()) static_cast<void>(new auto(buffers));  // NOLINT(*NewDeleteLeaks)
    throw;
  }
}

double time_all_reduce(RankGroup& group, std::string_view kernel, int num_tokens, int width) {
  const MessageSize size{num_tokens, width};
  const auto buffers = std::make_shared<LinkBuffers>(group, kernel, size.count());
  const auto times = std::make_shared<std::vector<double>>();
  group.run([buffers, times, size](int rank) {
    constexpr int kRuns = 11;
    const int in_a_row = std::clamp(8192 / size.num_tokens, 4, 128);
    Backend& backend = buffers->group.backend(rank);
    backend.fill(buffers->branch(rank), 0, buffers->bytes);
    backend.fill(buffers->residual(rank), 0, buffers->bytes);
    const auto work = [&] {
      for (int count = 0; count < in_a_row; ++count) buffers->sum(rank, size);
    };
    const bool replays = buffers->capture(rank, work);
    for (int run = 0; run < kRuns; ++run) {
      buffers->group.communicator(rank).meet();
      const auto start = std::chrono::steady_clock::now();
      replays ? buffers->of[rank].graph->replay() : work();
      backend.synchronize();
      const std::chrono::duration<double, std::micro> took =
          std::chrono::steady_clock::now() - start;
      if (rank == 0) times->push_back(took.count() / in_a_row);
    }
  });
  std::ranges::sort(*times);
  return (*times)[times->size() / 2];
}

}  // namespace nybble

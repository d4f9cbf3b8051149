// As libnybble_cuda.so, a device that has the CPU's kernels, graphs, and the traits that the words
// of $STAND_IN name.
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <thread>

#include "engine/harness.h"
#include "kernels/catalog/catalog.h"
#include "kernels/catalog/named_gpus.h"

namespace nybble::testing {
namespace {

bool has(std::string_view trait) {
  const char* traits = std::getenv("STAND_IN");
  return traits != nullptr && std::string_view(traits).find(trait) != std::string_view::npos;
}

class StandIn final : public WrappedBackend {
 public:
  explicit StandIn(int index) : WrappedBackend(true), index_(index) {
    // Enough for `nybble explain`: a GPU of which other programs hold 3 GiB.
    if (has("rtx4090")) {
      device_info = find_named_gpu("rtx4090").value_or(DeviceInfo{});
      free = device_info.memory_bytes - (size_t{3} << 30);
      for (const KernelInfo& kernel : cuda_kernels()) card_launchers_.push_back({kernel.name, {}});
    }
    // Another program holds the memory for as long as that file exists.
    if (const char* file = std::getenv("STAND_IN_TAKEN"); file && std::filesystem::exists(file)) {
      free = 0;
    }
    device_info.drives_display = has("display");
    if (has("rocm-7.2")) device_info.driver = "HIP 7.2";
    intercept = [this](std::string_view name, const OpArgs& args, const auto& launch) {
      if (name == "linear_f32") {
        // The self-check takes fewer tokens than the warm-up of a graph for 96.
        lost_ |= has("faults-at-once") ||
                 (has("faults-late") && std::get<LinearArgs>(args).num_tokens == 96);
        if (has("fails-to-launch")) fail("too many resources requested for launch");
      }
      // No start has a chunk of that many tokens.
      if (name == "attention" && index_ == 1 &&
          std::get<AttentionArgs>(args).batch.max_query_len == 37) {
        if (has("second-fails")) fail("the card has fallen off the bus");
        if (has("second-hangs")) std::this_thread::sleep_for(std::chrono::hours(1));
      }
      if (name == "attention" && has("races")) has_graph_run_ |= replaying_;
      const bool skips =
          (replaying_ && has("skips-in-graphs")) || (has_graph_run_ && random_() % 2 == 0);
      if (!lost_ && !(skips && name == "attention")) launch();
    };
  }

  int device_index() const override { return index_; }
  int device_count() const override { return has("two-cards") ? 2 : 1; }

  const std::vector<NamedLauncher>& launchers() const override {
    return card_launchers_.empty() ? WrappedBackend::launchers() : card_launchers_;
  }

  void synchronize() override {
    if (lost_) fail("an illegal instruction was encountered");
  }

  // Large fills only probe the memory's speed.
  void fill(void* device, int byte, size_t bytes) override {
    if (bytes < size_t{256} << 20) return WrappedBackend::fill(device, byte, bytes);
    if (has("spills")) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  std::unique_ptr<CapturedGraph> capture(const std::function<void()>& work) override {
    return std::make_unique<NotedGraph>(WrappedBackend::capture(work), replaying_);
  }

 private:
  class NotedGraph final : public CapturedGraph {
   public:
    NotedGraph(std::unique_ptr<CapturedGraph> graph, bool& replaying)
        : graph_(std::move(graph)), replaying_(replaying) {}
    void replay() override {
      replaying_ = true;
      graph_->replay();
      replaying_ = false;
    }

   private:
    std::unique_ptr<CapturedGraph> graph_;
    bool& replaying_;
  };

  int index_;
  std::vector<NamedLauncher> card_launchers_;
  bool lost_ = false;
  bool has_graph_run_ = false;  // Before that, a kernel must pass its self-check.
  std::minstd_rand random_;
  bool replaying_ = false;
};

}  // namespace
}  // namespace nybble::testing

extern "C" nybble::Backend* nybble_open_backend(int device_index, std::string* reason) {
  if (!nybble::testing::has("refuses")) return new nybble::testing::StandIn(device_index);
  *reason = "the stand-in's reason";
  return nullptr;
}

#include "conformance/trial.h"

#include <algorithm>
#include <exception>
#include <optional>

#include "catalog/layouts.h"
#include "core/error.h"

namespace nybble::conformance {
namespace {

// Poisoned device memory between two poisoned guard bands.
class Guarded {
 public:
  Guarded(Backend& backend, size_t bytes)
      : backend_(backend), bytes_(bytes), memory_(backend.allocate(bytes + 2 * kGuardBytes)) {
    backend.fill(memory_.get(), kPoison, bytes + 2 * kGuardBytes);
  }

  std::byte* data() const { return memory_.get() + kGuardBytes; }
  Workspace as_workspace() const { return {data(), bytes_}; }

  void check_guards(std::string_view name, Findings& findings) const {
    std::vector<uint8_t> band(kGuardBytes);
    for (const std::byte* start : {memory_.get(), data() + bytes_}) {
      backend_.download(band.data(), start, kGuardBytes);
      const auto hit = std::find_if(band.begin(), band.end(), [](int x) { return x != kPoison; });
      if (hit == band.end()) continue;
      findings.add(format_text("{}: written at byte {}, outside its {}", name,
                               start - data() + (hit - band.begin()), bytes_));
    }
  }

 private:
  static constexpr size_t kGuardBytes = 4096;

  Backend& backend_;
  size_t bytes_;
  DeviceMemory memory_;
};

// A trial on a device.
class Staged {
 public:
  Staged(Backend& backend, const KernelInfo& kernel, const Problem& problem, const Trial& trial)
      : backend_(backend),
        trial_(trial),
        launcher_(backend.find_launcher(kernel.name)),
        workspace_(backend, workspace_bytes(kernel, problem, trial.size, backend.device())) {
    if (launcher_ == nullptr) fail("this build has no launcher for it");
    Addresses addresses{.weight = &packed_};
    for (const Buffer& buffer : trial.buffers) {
      addresses.of_buffer[&buffer] = buffers_.emplace_back(backend, buffer.bytes().size()).data();
    }
    if (!trial.weight.parts.empty()) {
      weight_.emplace(backend, packed_bytes(kernel.layout, trial.weight.desc));
      const Guarded scratch(backend, pack_scratch_bytes(kernel.layout));
      packed_ = backend.pack(trial.weight, kernel.layout, weight_->data(), scratch.as_workspace());
      backend.synchronize();
    }
    args_ = trial.args(addresses);
  }

  // Returns the content of each buffer afterwards.
  std::vector<std::vector<uint8_t>> run(int workspace_byte, bool as_graph, Findings& findings) {
    const Workspace workspace = workspace_.as_workspace();
    if (workspace.bytes > 0) backend_.fill(workspace.data, workspace_byte, workspace.bytes);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const std::span<const uint8_t> before = trial_.buffers[i].bytes();
      backend_.upload(buffers_[i].data(), before.data(), before.size());
    }

    const auto launch = [&] { (*launcher_)(args_, workspace); };
    const std::unique_ptr<Graph> graph = as_graph ? backend_.capture(launch) : nullptr;
    graph ? graph->replay() : launch();
    backend_.synchronize();

    std::vector<std::vector<uint8_t>> contents;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = trial_.buffers[i];
      std::vector<uint8_t>& after = contents.emplace_back(buffer.bytes().size());
      backend_.download(after.data(), buffers_[i].data(), after.size());
      buffer.check(after, findings);
      buffers_[i].check_guards(buffer.name(), findings);
    }
    workspace_.check_guards("workspace", findings);
    if (weight_) weight_->check_guards("packed weight", findings);
    return contents;
  }

 private:
  Backend& backend_;
  const Trial& trial_;
  const Launcher* launcher_;
  Guarded workspace_;
  std::vector<Guarded> buffers_;
  std::optional<Guarded> weight_;
  PackedWeight packed_;
  OpArgs args_;
};

}  // namespace

Findings run_trial(Backend& backend, const KernelInfo& kernel, const Problem& problem,
                   const Trial& trial, Repeat repeat) {
  Findings findings;
  try {
    Staged staged(backend, kernel, problem, trial);
    const auto first = staged.run(kPoison, false, findings);
    if (repeat == Repeat::never || !findings.detail.empty()) return findings;

    constexpr int kFiniteByte = 0x3C;
    const auto second = staged.run(kFiniteByte, repeat == Repeat::graph, findings);
    if (!findings.detail.empty()) findings.detail.insert(0, "in the second run only, ");
    for (size_t i = 0; i < first.size(); ++i) {
      if (first[i] == second[i]) continue;
      findings.add(format_text("{}: a second run gave other bits", trial.buffers[i].name()));
    }
  } catch (const std::exception& error) {
    findings.add(format_text("it did not run: {}", error.what()));
  }
  return findings;
}

}  // namespace nybble::conformance

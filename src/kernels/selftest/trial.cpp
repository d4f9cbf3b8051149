#include "kernels/selftest/trial.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/error.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/catalog/layouts.h"
#include "kernels/timing/stopwatch.h"

namespace nybble::conformance {
namespace {

// Poisoned device memory between two poisoned guard bands.
class Guarded {
 public:
  Guarded(Backend& backend, size_t bytes)
      : backend_(&backend), bytes_(bytes), memory_(backend.allocate(bytes + 2 * kGuardBytes)) {
    backend.fill(memory_.get(), kPoison, bytes + 2 * kGuardBytes);
  }

  std::byte* data() const { return memory_.get() + kGuardBytes; }
  Workspace as_workspace() const { return {data(), bytes_}; }

  void check_guards(std::string_view name, Findings& findings) const {
    std::vector<uint8_t> band(kGuardBytes);
    for (const std::byte* start : {memory_.get(), data() + bytes_}) {
      backend_->download(band.data(), start, kGuardBytes);
      const auto hit = std::find_if(band.begin(), band.end(), [](int x) { return x != kPoison; });
      if (hit == band.end()) continue;
      findings.add(format_text("{}: written at byte {}, outside its {}", name,
                               start - data() + (hit - band.begin()), bytes_));
    }
  }

 private:
  static constexpr size_t kGuardBytes = 4096;

  Backend* backend_;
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
    if (problem.is<LinearProblem>() && !trial.next_weight.parts.empty()) {
      const Problem next = LinearProblem{trial.next_weight.desc, kF32Output};
      const size_t bytes = workspace_bytes(kernel, next, trial.size, backend.device());
      if (bytes > workspace_.as_workspace().bytes) workspace_ = Guarded(backend, bytes);
    }
    Addresses addresses{.weight = &packed_, .next_weight = &next_packed_};
    if (trial.mailbox_bytes > 0) {
      mailbox_ = backend.allocate_mapped(trial.mailbox_bytes);
      if (mailbox_ == nullptr) fail("no host memory can be pinned");
      addresses.mailbox = mailbox_.get();
    }
    for (const Buffer& buffer : trial.buffers) {
      addresses.of_buffer[&buffer] = buffers_.emplace_back(backend, buffer.bytes().size()).data();
    }
    const auto place = trial.reverses_experts ? &Staged::pack_reversed : &Staged::pack;
    packed_ = (this->*place)(trial.weight, kernel.layout);
    next_packed_ = (this->*place)(trial.next_weight, kernel.layout);
    args_ = trial.args(addresses);
  }

  // Returns the content of each buffer afterwards.
  std::vector<std::vector<uint8_t>> run(int workspace_byte, bool as_graph, Findings& findings) {
    std::vector<uint8_t> one_by_one;
    if (trial_.chained_output != nullptr) one_by_one = run_apart(findings);
    reset(workspace_byte);
    const auto launch = [&] { (*launcher_)(args_, workspace_.as_workspace()); };
    const std::unique_ptr<CapturedGraph> graph = as_graph ? backend_.capture(launch) : nullptr;
    graph ? graph->replay() : launch();
    backend_.synchronize();

    std::vector<std::vector<uint8_t>> contents;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = trial_.buffers[i];
      std::vector<uint8_t>& after = contents.emplace_back(download(i));
      if (trial_.chained_output == nullptr) {
        buffer.check(after, findings);
      } else if (&buffer != trial_.chained_output) {
        after.clear();
      } else if (after != one_by_one) {
        findings.add(format_text("{}: one launch gave other bits than two", buffer.name()));
      }
      buffers_[i].check_guards(buffer.name(), findings);
    }
    workspace_.check_guards("workspace", findings);
    for (const Guarded& weight : weights_) weight.check_guards("packed weight", findings);
    return contents;
  }

  double time() {
    constexpr size_t kLaunches = 64;
    reset(0);
    const std::vector<OpArgs> turns(kLaunches, args_);
    Stopwatch stopwatch(backend_, *launcher_, turns, workspace_.as_workspace(), 1e-3);
    while (stopwatch.lap()) {
    }
    return stopwatch.microseconds();
  }

 private:
  PackedWeight pack(const HostWeight& weight, Layout layout) {
    if (weight.parts.empty()) return {};
    std::byte* data = weights_.emplace_back(backend_, packed_bytes(layout, weight.desc)).data();
    const Guarded scratch(backend_, pack_scratch_bytes(layout));
    PackedWeight packed = backend_.pack(weight, layout, data, scratch.as_workspace());
    backend_.synchronize();
    return packed;
  }

  PackedWeight pack_reversed(const HostWeight& weight, Layout layout) {
    if (weight.parts.empty()) return {};
    const size_t parts = weight.desc.part_sizes.size();
    HostWeight reversed = weight;
    std::vector<int32_t> places;
    std::vector<float> global_scales;  // These stay in the experts' order.
    for (size_t part = 0; part < weight.parts.size(); ++part) {
      if (part % parts == 0) places.push_back(weight.desc.experts - 1 - part / parts);
      reversed.parts[places.back() * parts + part % parts] = weight.parts[part];
      global_scales.push_back(weight.parts[part].global_scale);
    }
    PackedWeight packed = pack(reversed, layout);
    std::byte* table = weights_.emplace_back(backend_, std::span(places).size_bytes()).data();
    backend_.upload(table, places.data(), std::span(places).size_bytes());
    packed.expert_places = reinterpret_cast<const int32_t*>(table);
    packed.global_scales = std::move(global_scales);
    return packed;
  }

  void reset(int workspace_byte) {
    const Workspace workspace = workspace_.as_workspace();
    if (workspace.bytes > 0) backend_.fill(workspace.data, workspace_byte, workspace.bytes);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const std::span<const uint8_t> before = trial_.buffers[i].bytes();
      backend_.upload(buffers_[i].data(), before.data(), before.size());
    }
  }

  std::vector<uint8_t> download(size_t buffer) const {
    std::vector<uint8_t> content(trial_.buffers[buffer].bytes().size());
    backend_.download(content.data(), buffers_[buffer].data(), content.size());
    return content;
  }

  // Returns the chained output.
  std::vector<uint8_t> run_apart(Findings& findings) {
    reset(kPoison);
    LinearArgs first = std::get<LinearArgs>(args_);
    const LinearArgs second = *std::exchange(first.next, nullptr);
    (*launcher_)(first, workspace_.as_workspace());
    (*launcher_)(second, workspace_.as_workspace());
    std::vector<uint8_t> output;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      std::vector<uint8_t> after = download(i);
      if (&trial_.buffers[i] == trial_.chained_output) output = after;
      trial_.buffers[i].check(after, findings);
    }
    return output;
  }

  Backend& backend_;
  const Trial& trial_;
  const Launcher* launcher_;
  Guarded workspace_;
  DeviceMemory mailbox_;
  std::vector<Guarded> buffers_;
  std::vector<Guarded> weights_;
  PackedWeight packed_;
  PackedWeight next_packed_;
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
    if (backend.is_lost()) throw KernelFault(kernel, error);
    findings.add(format_text("it did not run: {}", error.what()));
  }
  return findings;
}

double time_trial(Backend& backend, const KernelInfo& kernel, const Problem& problem,
                  const Trial& trial) {
  return Staged(backend, kernel, problem, trial).time();
}

}  // namespace nybble::conformance

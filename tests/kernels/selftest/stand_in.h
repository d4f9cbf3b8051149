#pragma once

#include <memory>
#include <vector>

#include "kernels/open.h"
#include "kernels/selftest/conformance.h"

namespace nybble::testing {

// A back end in host memory whose one kernel is whatever a test supplies.
class StandIn final : public Backend {
 public:
  void install(const KernelInfo& kernel, Launcher launcher) {
    kernel_ = kernel;
    launchers_ = {{kernel.name, std::move(launcher)}};
  }

  std::vector<CheckResult> run(ConformanceOptions options) {
    options.kernels = {&kernel_, 1};
    std::vector<CheckResult> results;
    run_conformance(*this, options, [&](const CheckResult& result) { results.push_back(result); });
    return results;
  }

  Backend& cpu() { return *cpu_; }
  const HostWeight& last_weight() const { return last_weight_; }

  const DeviceInfo& device() const override { return cpu_->device(); }
  size_t free_bytes() override { return cpu_->free_bytes(); }
  DeviceMemory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void upload(void* to, const void* from, size_t bytes) override { cpu_->upload(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override {
    cpu_->download(to, from, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { cpu_->copy(to, from, bytes); }
  void fill(void* to, int byte, size_t bytes) override { cpu_->fill(to, byte, bytes); }
  void synchronize() override {}
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  DeviceLimits measure_limits() override { return cpu_->measure_limits(); }

 private:
  void write_layout(const HostWeight& weight, Layout layout, void* destination,
                    Workspace scratch) override {
    last_weight_ = weight;
    cpu_->pack(weight, layout, destination, scratch);
  }

  std::unique_ptr<Backend> cpu_ = open_backend("cpu", 1).backend;
  KernelInfo kernel_;
  std::vector<NamedLauncher> launchers_;
  HostWeight last_weight_;
};

}  // namespace nybble::testing

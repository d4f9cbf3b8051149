// One launch, prepared on the host: its inputs, its arguments and the expected outputs.
#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "device/backend.h"
#include "kernels/catalog/catalog.h"
#include "kernels/selftest/buffer.h"

namespace nybble::conformance {

// Where a trial's buffers lie, on the host or on a device.
struct Addresses {
  struct Pointer {
    void* address;
    template <class T>
    operator T*() const {
      return static_cast<T*>(address);
    }
  };
  Pointer operator()(const Buffer& buffer) const { return {of_buffer.at(&buffer)}; }

  std::map<const Buffer*, void*> of_buffer;
  const PackedWeight* weight = nullptr;
  const PackedWeight* next_weight = nullptr;
  std::byte* mailbox = nullptr;
};

class Trial {
 public:
  Trial() = default;
  Trial(const Trial&) = delete;  // `args` refers to the buffers.

  // A matrix with at least `padding` poisoned columns after its own.
  Buffer& add_matrix(std::string name, Type type, int rows, int cols, int padding) {
    return buffers.emplace_back(std::move(name), type, rows,
                                round_up(cols + padding, kStrideMultiple));
  }

  template <class T>
  Buffer& add_array(std::string name, const std::vector<T>& values) {
    Buffer& buffer = buffers.emplace_back(std::move(name), Type::bytes, values.size(), sizeof(T));
    if (!values.empty()) std::memcpy(buffer.bytes().data(), values.data(), buffer.bytes().size());
    return buffer;
  }

  Buffer& add_normal(std::string name, int count, Random& random, float deviation, float mean) {
    Buffer& buffer = buffers.emplace_back(std::move(name), Type::f32, 1, count);
    buffer.set_normal(0, count, random, deviation, mean);
    return buffer;
  }

  // The arguments for a reference.
  template <class Args>
  Args on_host() {
    Addresses addresses;
    for (Buffer& buffer : buffers) addresses.of_buffer[&buffer] = buffer.bytes().data();
    return std::get<Args>(args(addresses));
  }

  // Every buffer of bytes must end as the reference leaves it.
  template <class Args>
  void expect_as(const std::function<void(const Args&)>& reference) {
    std::map<const Buffer*, std::vector<uint8_t>> after;
    Addresses addresses;
    for (const Buffer& buffer : buffers) {
      after[&buffer].assign(buffer.bytes().begin(), buffer.bytes().end());
      addresses.of_buffer[&buffer] = after[&buffer].data();
    }
    reference(std::get<Args>(args(addresses)));
    for (Buffer& buffer : buffers) {
      const std::vector<uint8_t>& bytes = after[&buffer];
      for (size_t i = 0; i < bytes.size(); ++i) {
        if (bytes[i] == buffer.bytes()[i]) continue;
        buffer.expect_exactly(i / buffer.stride(), i % buffer.stride(), bytes[i]);
      }
    }
  }

  std::deque<Buffer> buffers;
  HostWeight weight;       // for embed, linear and expert_linear
  HostWeight next_weight;  // for LinearArgs::sibling or next, or MoeArgs::down
  // The output of LinearArgs::next. No reference can say how the values between the layers round,
  // so the layers first run apart, and the fused launch must then give the same bits here.
  const Buffer* chained_output = nullptr;
  bool reverses_experts = false;  // Their places are then given by PackedWeight::expert_places.
  LaunchSize size;
  size_t mailbox_bytes = 0;  // of host memory that kernels can reach
  std::function<OpArgs(const Addresses&)> args;
};

enum class Repeat : uint8_t { never, launch, graph };

// Launches `kernel` and compares. A repeat starts from other workspace content, and must give the
// same bits.
Findings run_trial(Backend& backend, const KernelInfo& kernel, const Problem& problem,
                   const Trial& trial, Repeat repeat);

// Microseconds for each of many launches in a row, on the same data.
double time_trial(Backend& backend, const KernelInfo& kernel, const Problem& problem,
                  const Trial& trial);

}  // namespace nybble::conformance

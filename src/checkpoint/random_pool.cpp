#include "checkpoint/random_pool.h"

#include <sys/mman.h>

#include "base/numbers.h"

namespace nybble {
namespace {

constexpr size_t kLargestPageBytes = size_t{64} << 10;
constexpr size_t kAlignment = 64;
// Requests up to this size share one mapping, so that its page faults are paid only once.
constexpr size_t kSharedWindowBytes = size_t{192} << 20;
constexpr const char* kName = "dummy-weights";

}  // namespace

RandomPool::RandomPool(std::vector<uint16_t> samples, size_t period)
    : samples_(std::move(samples)), period_bytes_(period * kLargestPageBytes) {}

void RandomPool::fill() {
  memory_ = std::make_unique<File>(memfd_create(kName, MFD_CLOEXEC), kName);
  std::vector<uint16_t> page(kLargestPageBytes / sizeof(uint16_t));
  for (size_t offset = 0; offset < period_bytes_; offset += kLargestPageBytes) {
    for (size_t i = 0; i < page.size(); i += 4) {
      const uint64_t bits = mix_bits(period_bytes_, offset + i);
      for (size_t j = 0; j < 4; ++j) page[i + j] = samples_[(bits >> 16 * j) % kSamples];
    }
    memory_->write({reinterpret_cast<const char*>(page.data()), kLargestPageBytes});
  }
  shared_window_ = map_repeatedly(period_bytes_ + kSharedWindowBytes);
}

std::shared_ptr<const uint8_t> RandomPool::map_repeatedly(size_t size) const {
  size = round_up(size, period_bytes_);
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail_with_errno("reserve addresses for", kName);
  auto* bytes = static_cast<uint8_t*>(start);
  std::shared_ptr<uint8_t> window(bytes, [size](uint8_t* mapped) { munmap(mapped, size); });
  for (size_t offset = 0; offset < size; offset += period_bytes_) {
    if (mmap(bytes + offset, period_bytes_, PROT_READ, MAP_SHARED | MAP_FIXED,
             memory_->descriptor(), 0) == MAP_FAILED) {
      fail_with_errno("map", kName);
    }
  }
  return window;
}

std::shared_ptr<const uint8_t> RandomPool::take(size_t size, uint64_t seed) {
  std::call_once(filled_, [this] { fill(); });
  const size_t offset = seed % (period_bytes_ / kAlignment) * kAlignment;
  auto window = size <= kSharedWindowBytes ? shared_window_ : map_repeatedly(offset + size);
  return {window, window.get() + offset};
}

}  // namespace nybble

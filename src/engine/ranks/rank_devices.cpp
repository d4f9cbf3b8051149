#include "engine/ranks/rank_devices.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "base/parallel.h"

namespace nybble {
namespace {

// Empty unless `list` is numbers with commas between them.
std::vector<int> gpu_numbers(std::string_view list) {
  std::vector<int> numbers;
  for (const char *at = list.data(), *end = at + list.size();; ++at) {
    int number = -1;
    at = std::from_chars(at, end, number).ptr;
    if (number < 0 || number > 1023 || (at != end && *at != ',')) return {};
    numbers.push_back(number);
    if (at == end) return numbers;
  }
}

int threads_per_rank(const EngineOptions& options) {
  const int ranks = rank_count(options);
  if (ranks == 1) return options.cpu_threads;
  return std::max(1, (options.cpu_threads > 0 ? options.cpu_threads : usable_cores()) / ranks);
}

}  // namespace

std::vector<std::string> rank_devices(const EngineOptions& options) {
  const int ranks = options.parallel.ranks;
  if (ranks < 1 || ranks > kMaxRanks)
    fail("--tensor-parallel-size must be between 1 and {}, not {}", kMaxRanks, ranks);
  const std::string& device = options.device;
  const std::string kind = device.substr(0, device.find(':'));
  std::vector<int> numbers;
  if (kind == "cuda" || kind == "hip")
    numbers = gpu_numbers(kind == device ? "0" : device.substr(kind.size() + 1));
  if (numbers.empty() || (numbers.size() == 1 && ranks == 1))
    return std::vector<std::string>(ranks, device);

  if (numbers.size() == 1) {
    while (std::ssize(numbers) < ranks) numbers.push_back(numbers.back() + 1);
  }
  if (numbers.size() > kMaxRanks)
    fail("--device {} lists {} GPUs; list at most {}", device, numbers.size(), kMaxRanks);
  if (ranks != 1 && std::ssize(numbers) != ranks) {
    fail("--device {} lists {} GPUs, and --tensor-parallel-size is {}; list one for each rank",
         device, numbers.size(), ranks);
  }
  std::vector<std::string> names;
  names.reserve(numbers.size());
  for (const int number : numbers) names.push_back(format_text("{}:{}", kind, number));
  return names;
}

OpenedBackend open_first_rank(const EngineOptions& options) {
  const std::vector<std::string> names = rank_devices(options);
  // Streams that share one of the driver's queues would wait for each other's waiting kernels.
  if (names.front().find(':') != std::string::npos &&
      std::set(names.begin(), names.end()).size() < names.size()) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*overwrite=*/0);
    setenv("GPU_MAX_HW_QUEUES", "32", /*overwrite=*/0);
  }
  return open_backend(names.front(), threads_per_rank(options));
}

Backends open_ranks(const EngineOptions& options, std::unique_ptr<Backend> first) {
  const DeviceInfo device = first->device();
  const bool on_cpu = device.kind == DeviceKind::cpu;
  EngineOptions exact = options;
  if (exact.device == "auto")
    exact.device = on_cpu ? "cpu" : device.kind == DeviceKind::cuda ? "cuda" : "hip";
  const std::vector<std::string> names = rank_devices(exact);
  const size_t ranks = options.parallel.first_rank_alone ? 1 : names.size();
  const size_t distinct = std::set(names.begin(), names.end()).size();
  if (ranks > 1 && !on_cpu && std::cmp_greater(distinct, first->device_count())) {
    fail("--tensor-parallel-size {} needs {} GPUs, and this process sees {}; lower it", ranks,
         distinct, first->device_count());
  }

  Backends backends(ranks);
  backends.front() = std::move(first);
  if (ranks == 1) return backends;
  run_in_parallel(ranks - 1, kMaxRanks, [&](size_t task) {
    backends[task + 1] = open_backend(names[task + 1], threads_per_rank(options)).backend;
  });
  // What every rank computes whole must give each the same bits, so they need the same kernels.
  for (size_t rank = 1; rank < ranks; ++rank) {
    const DeviceInfo& other = backends[rank]->device();
    if (other.architecture == device.architecture && other.num_sms == device.num_sms) continue;
    fail(
        "rank {} is on {} and rank 0 on {}, but ranks need GPUs of one model; list such with "
        "--device",
        rank, other.name, device.name);
  }
  backends.front()->bind_thread();
  return backends;
}

std::vector<Backend*> pointers_to(const Backends& backends) {
  std::vector<Backend*> pointers;
  pointers.reserve(backends.size());
  for (const std::unique_ptr<Backend>& backend : backends) pointers.push_back(backend.get());
  return pointers;
}

int ranks_per_device(std::span<Backend* const> ranks) {
  ptrdiff_t most = 1;
  for (const Backend* rank : ranks)
    most = std::max(most, std::ranges::count(ranks, rank->device_index(), &Backend::device_index));
  return static_cast<int>(most);
}

}  // namespace nybble

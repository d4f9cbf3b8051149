#include "engine/startup/tier_plan.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <string>

#include "base/log.h"
#include "cache/cache_layout.h"
#include "cache/tiers/entry_file.h"
#include "engine/ranks/rank_devices.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/tuning_file.h"
#include "kernels/open.h"

namespace nybble {
namespace {

constexpr size_t kDefaultTierShare = 4;  // a quarter
constexpr size_t kMaxDefaultTierBytes = 16 * kGiB;
// Where the cache is in host memory anyway, the tier only leads to the disk.
constexpr size_t kMaxStagingBytes = kGiB;

// Rank 0 has about the largest share, so its bytes stand for each rank's.
size_t left_by(const EngineOptions& options, const MemoryPlan& plan, const DeviceInfo& device,
               size_t host_available) {
  const bool shares_memory = device.kind == DeviceKind::cpu || device.unified;
  const size_t taken = plan.on_host.total() + (shares_memory ? plan.bytes.total() : 0);
  return host_available - std::min(taken * rank_count(options), host_available);
}

// Hashing the weights would take longer than the start. No write leaves a file's ctime as it was.
std::string describe_files(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::set<std::string> lines;
  for (const auto& file :
       fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    const fs::path& path = file.path();
    struct stat status {};
    if (path.extension() != ".safetensors" && path.extension() != ".json") continue;
    if (stat(path.c_str(), &status) != 0) continue;
    lines.insert(format_text("{:?} {} {}.{} {}.{}\n", fs::canonical(path).string(), status.st_size,
                             status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                             status.st_ctim.tv_nsec));
  }
  std::string text;
  for (const std::string& line : lines) text += line;
  return text;
}

// All that decides what a prefix leaves in the cache, and how that is laid out.
std::string describe_for_disk(const EngineOptions& options, const std::filesystem::path& folder,
                              const ModelSpec& spec, const DeviceInfo& device) {
  std::string text = format_text(
      "build {}, {:?} {:?}, dummy {}, quantized {}, bits {}, cache {}, drafter {} {}, {:?} {:?}\n",
      fingerprint(program_files(device.kind)), device.name, device.architecture,
      options.dummy_weights, options.quantize_nvfp4, options.activation_bits.value_or(0),
      options.kv_format ? options.kv_format->name() : "auto", spec.needs().has_drafter(),
      options.speculation.quantized, options.hf_overrides, options.images.processor_overrides);
  if (const int ranks = rank_count(options); ranks > 1) text += format_text("{} ranks\n", ranks);
  for (const std::string& kernel : options.forced_kernels) text += format_text("{:?}\n", kernel);
  for (const CacheSpec& cache : spec.needs().caches) {
    for (const size_t bytes : cache.bytes) text += format_text("{}/{} ", bytes, cache.window);
  }
  if (spec.needs().drafts_blocks) text += describe_files(spec.drafter_folder());
  return text + describe_files(folder);
}

std::filesystem::path make_disk_folder(const OffloadOptions& options, size_t least) {
  if (options.disk_bytes < 2 * least) {
    fail("--kv-offloading-disk-size is {}, but this model needs at least {}",
         size_text(options.disk_bytes), size_text(2 * least));
  }
  try {
    return make_private_folder(options.folder);
  } catch (const Error& error) {
    fail("--kv-offloading-dir: {}; name another folder", error.what());
  }
}

}  // namespace

size_t host_tier_bytes(const EngineOptions& options, const MemoryPlan& plan,
                       const DeviceInfo& device, size_t host_available) {
  if (!options.prefix_caching) return 0;
  if (options.offload.host_bytes) return *options.offload.host_bytes;
  const size_t share = left_by(options, plan, device, host_available) / kDefaultTierShare;
  if (device.kind != DeviceKind::cpu && !device.unified) {
    return std::min(share, kMaxDefaultTierBytes);
  }
  return options.offload.folder.empty() ? 0 : std::min(share, kMaxStagingBytes);
}

TierSetup check_tiers(const EngineOptions& options, const ModelSpec& spec, const MemoryPlan& plan,
                      const DeviceInfo& device, size_t host_available) {
  const OffloadOptions& offload = options.offload;
  const bool has_disk = !offload.folder.empty();
  const bool is_asked = has_disk || offload.host_bytes.value_or(0) > 0;
  if (is_asked && !options.prefix_caching) {
    fail("--kv-offloading-{} needs the prefix cache; leave out --no-enable-prefix-caching",
         has_disk ? "dir" : "size");
  }
  const CacheLayout layout = form_cache_groups(spec.needs().caches);
  if (layout.groups.empty()) {
    if (is_asked) fail("a model without attention has no prefix tiers; leave their flags out");
    return {};
  }

  TierSetup setup{.host_bytes = host_tier_bytes(options, plan, device, host_available)};
  const size_t least = rank_count(options) *
                       (layout.state_bytes() + (layout.groups.size() + 1) * layout.block_bytes());
  if (setup.host_bytes < least) {
    if (!is_asked) return {};
    fail("--kv-offloading-size is {}, but this model needs at least {}{}",
         size_text(setup.host_bytes), size_text(least),
         has_disk ? ", through which prefixes pass to the disk" : "");
  }
  if (const size_t left = left_by(options, plan, device, host_available); setup.host_bytes > left) {
    fail("--kv-offloading-size is {}, but only {} of host memory is available; give less",
         size_text(setup.host_bytes), size_text(left));
  }
  if (offload.host_bytes) {
    setup.pinned_at_start = setup.host_bytes;
  } else if (has_disk) {
    setup.pinned_at_start = std::max(kMaxStagingBytes, 2 * least);
  }
  if (has_disk) {
    setup.folder = make_disk_folder(offload, least);
    setup.disk_bytes = offload.disk_bytes;
  }
  return setup;
}

TierSetup set_up_tiers(const EngineOptions& options, const std::filesystem::path& model_folder,
                       const ModelSpec& spec, const MemoryPlan& plan, const DeviceInfo& device,
                       size_t host_available) {
  TierSetup setup = check_tiers(options, spec, plan, device, host_available);
  if (setup.host_bytes == 0) return setup;
  const bool has_disk = !setup.folder.empty();
  if (has_disk) setup.model = describe_for_disk(options, model_folder, spec, device);
  log_info("evicted prefixes go to up to {} of host memory (--kv-offloading-size){}",
           size_text(setup.host_bytes),
           has_disk
               ? format_text(", and {} in {}", size_text(setup.disk_bytes), setup.folder.string())
               : "");
  return setup;
}

}  // namespace nybble

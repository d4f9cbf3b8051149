// A memory plan in words: its regions, and for one that does not fit, the flags that would mend it.
#include "base/error.h"
#include "cache/cache_layout.h"
#include "engine/startup/memory_plan.h"

namespace nybble {
namespace {

std::string sizes_text(const std::vector<std::pair<std::string_view, size_t>>& parts) {
  std::string text;
  for (const auto& [name, size] : parts) {
    if (size > 0) text += format_text("{}{} {}", text.empty() ? "" : ", ", name, size_text(size));
  }
  return text;
}

struct Adviser : MemoryInputs {
  template <class Change>
  bool fits_after(const Change& change) const {
    MemoryInputs other = *this;
    change(other);
    return search_plan(other).fits();
  }

  bool fits_with_cache(KvFormat format) const {
    for (const Operation& operation : needs.operations) {
      const AttentionShape* attention = operation.problem.dense_attention();
      if (attention != nullptr && format == kNvfp4Kv && !attention->suits_nvfp4()) return false;
    }
    return fits_after([&](MemoryInputs& other) {
      for (CacheSpec& cache : other.needs.caches) {
        if (cache.kind == CacheSpec::Kind::recurrent) continue;
        for (size_t& bytes : cache.bytes) {
          bytes = kv_bytes(format.element, bytes / kv_bytes(needs.kv_format.element, 1));
        }
      }
    });
  }

  // Changes of one flag each, every one of which has been planned and found to fit.
  std::vector<std::string> remedies(const MemoryPlan& refused) const {
    std::vector<std::string> found;
    const auto lower = [&](std::string_view flag, std::optional<int> MemoryRequest::*field) {
      const auto value = largest_passing(1, (request.*field).value_or(0), [&](int tried) {
        return fits_after([&](MemoryInputs& other) { other.request.*field = tried; });
      });
      if (value) found.push_back(format_text("{} {}", flag, *value));
    };
    lower("--max-model-len", &MemoryRequest::max_model_len);
    lower("--max-num-seqs", &MemoryRequest::max_num_seqs);
    lower("--max-num-batched-tokens", &MemoryRequest::max_num_batched_tokens);

    if (needs.kv_format == kBf16Kv && fits_with_cache(kFp8Kv)) {
      found.emplace_back("--kv-cache-dtype fp8");
    } else if (needs.kv_format != kNvfp4Kv && fits_with_cache(kNvfp4Kv)) {
      found.emplace_back("--kv-cache-dtype nvfp4");
    }
    if (request.offloaded_bytes &&
        fits_after([](MemoryInputs& other) { other.request.offloaded_bytes.reset(); })) {
      found.emplace_back("no --cpu-offload-gb");
    }
    if (request.kv_cache_bytes) {
      const size_t bytes = form_cache_groups(needs.caches).block_bytes() * refused.context_blocks;
      if (!refused.holds_context() &&
          fits_after([&](MemoryInputs& other) { other.request.kv_cache_bytes = bytes; })) {
        found.push_back(format_text("--kv-cache-memory-bytes {}", bytes));
      } else if (fits_after([](MemoryInputs& other) { other.request.kv_cache_bytes.reset(); })) {
        found.emplace_back("no --kv-cache-memory-bytes");
      }
    } else {
      // It may have to be more than the plan's share, to take from the margin too.
      for (size_t percent = ceil_div(100 * refused.bytes.total(), device.memory_bytes);
           percent <= 100; ++percent) {
        const double share = static_cast<double>(percent) / 100;
        if (!fits_after([&](MemoryInputs& other) { other.request.utilization = share; })) continue;
        found.push_back(format_text("--gpu-memory-utilization {:.2f}", share));
        break;
      }
    }
    return found;
  }

  std::string advice(const MemoryPlan& refused) const {
    std::string flags;
    for (const std::string& remedy : remedies(refused)) {
      flags += (flags.empty() ? "" : ", or ") + remedy;
    }
    if (!flags.empty()) return "It would fit with " + flags;

    for (const double share : {request.utilization, 1.0}) {
      MemoryInputs defaults = *this;
      defaults.request.max_model_len.reset();
      defaults.request.max_num_seqs.reset();
      defaults.request.max_num_batched_tokens.reset();
      defaults.request.kv_cache_bytes.reset();
      defaults.request.utilization = share;
      const MemoryPlan plan = search_plan(defaults);
      if (!plan.fits()) continue;
      return format_text(
          "It would fit with --max-model-len {} --max-num-seqs {} --max-num-batched-tokens {} "
          "--gpu-memory-utilization {}{}",
          plan.max_model_len, plan.max_num_seqs, plan.max_num_batched_tokens, share,
          request.kv_cache_bytes ? " and no --kv-cache-memory-bytes" : "");
    }
    return "No sizing flag makes it fit: free some memory, or use a smaller or more quantized "
           "checkpoint";
  }

  std::string refusal_text(const MemoryPlan& plan) const {
    if (!plan.holds_context()) {
      return format_text(
          "--kv-cache-memory-bytes {} holds {} tokens, and one full context is {}. {}",
          request.kv_cache_bytes.value_or(0), plan.cache_tokens, plan.max_model_len, advice(plan));
    }
    if (!plan.fits_host() && plan.bytes.total() <= plan.budget_bytes) {
      return format_text(
          "not enough host memory: {} holds only some of the experts, so the host needs {}, and {} "
          "can be had. Close other programs, or use a smaller checkpoint",
          device.name, host_text(plan), size_text(plan.host_budget_bytes));
    }
    const std::string margin = margin_text(plan, device);
    const std::string limit =
        plan.budget_bytes < plan.available_bytes
            ? format_text("--gpu-memory-utilization {} of {}", request.utilization,
                          size_text(device.memory_bytes))
            : format_text("what is free of {}{}{}", size_text(device.memory_bytes),
                          margin.empty() ? "" : ", less ", margin);
    return format_text(
        "not enough memory on {}: a context of {} tokens and {} sequence{} need {} ({}), and the "
        "budget is {} ({}). {}",
        device.name, plan.max_model_len, plan.max_num_seqs, plan.max_num_seqs == 1 ? "" : "s",
        size_text(plan.bytes.total()), regions_text(plan.bytes), size_text(plan.budget_bytes),
        limit, advice(plan));
  }
};

}  // namespace

std::string refusal_text(const MemoryInputs& inputs, const MemoryPlan& plan) {
  return Adviser{inputs}.refusal_text(plan);
}

std::string size_text(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes >= kGiB) return format_text("{:.2f} GiB", value / kGiB);
  if (bytes >= kMiB) return format_text("{:.1f} MiB", value / kMiB);
  return format_text("{} KiB", ceil_div(bytes, 1024));
}

std::vector<std::pair<std::string_view, size_t>> named_regions(const MemoryRegions& bytes) {
  return {{"weights", bytes.weights},
          {"expert cache", bytes.experts},
          {"vision tower", bytes.tower},
          {"workspace", bytes.workspace},
          {"step buffers", bytes.step_buffers},
          {"graphs", bytes.graphs},
          {"driver", bytes.driver},
          {"recurrent state", bytes.state},
          {"KV cache", bytes.cache}};
}

std::string regions_text(const MemoryRegions& bytes) { return sizes_text(named_regions(bytes)); }

std::string snapshots_text(const MemoryPlan& plan) {
  const std::string in_host = format_text("in host memory ({})", size_text(plan.on_host.state));
  const std::string where =
      plan.host_slots == 0 ? "on the device"
      : plan.spare_slots == 0
          ? in_host
          : format_text("{} on the device and {} {}", plan.spare_slots, plan.host_slots, in_host);
  return format_text("{} snapshots of the recurrent state, {}", plan.snapshots(), where);
}

std::string images_text(const TowerNeeds& tower, const MemoryPlan& plan) {
  if (plan.max_image_tokens == 0) {
    return "images are not served, since the plan has no room for them; a lower --max-model-len "
           "or --max-num-seqs would leave some";
  }
  const int64_t pixels = int64_t{plan.max_image_tokens} * tower.pixels_per_token;
  return format_text(
      "the vision tower takes {} pixels at once ({} tokens){}", pixels, plan.max_image_tokens,
      plan.max_image_tokens < tower.max_tokens ? ", and larger images are scaled down" : "");
}

std::string experts_text(const ModelNeeds& needs, const MemoryPlan& plan) {
  const auto fetch = std::ranges::find(needs.operations, TokenScope::offloaded, &Operation::scope);
  return format_text("the experts lie in host memory, and the device caches {} of each layer's {}",
                     plan.cached_experts, fetch->problem.route().routed);
}

std::string host_text(const MemoryPlan& plan) {
  const MemoryRegions& bytes = plan.on_host;
  const std::string parts = sizes_text({{"experts", bytes.experts},
                                        {"embedding", bytes.weights},
                                        {"vision tower", bytes.tower},
                                        {"encoded images", bytes.cache},
                                        {"snapshots", bytes.state}});
  return parts.empty() ? parts : format_text("{} ({})", size_text(bytes.arena()), parts);
}

std::string margin_text(const MemoryPlan& plan, const DeviceInfo& device) {
  if (!device.unified && !device.drives_display) return {};
  return format_text("{} for the {}", size_text(plan.margin_bytes),
                     device.unified ? "system, which shares this memory" : "desktop");
}

}  // namespace nybble

#include "kernels/catalog/named_gpus.h"

#include "base/error.h"

namespace nybble {
namespace {

struct Card {
  std::string_view key;
  DeviceKind kind;
  std::string_view name;
  std::string_view architecture;
  Features features;
  int num_sms;
  size_t shared_kib;
  double memory_gib;  // roughly what the driver reports, which is a little under the nominal size
  double gb_per_second;
  double clock_ghz;
  bool unified = false;
};

constexpr DeviceKind kCuda = DeviceKind::cuda;
constexpr DeviceKind kHip = DeviceKind::hip;

constexpr Card kCards[] = {
    {"rtx3060", kCuda, "NVIDIA GeForce RTX 3060", "sm_86", cuda_features(86), 28, 99, 11.6, 360,
     1.777},
    {"rtx3090", kCuda, "NVIDIA GeForce RTX 3090", "sm_86", cuda_features(86), 82, 99, 23.5, 936,
     1.695},
    {"rtx4080", kCuda, "NVIDIA GeForce RTX 4080", "sm_89", cuda_features(89), 76, 99, 15.6, 717,
     2.505},
    {"rtx4090", kCuda, "NVIDIA GeForce RTX 4090", "sm_89", cuda_features(89), 128, 99, 23.5, 1008,
     2.52},
    {"rtx5060ti", kCuda, "NVIDIA GeForce RTX 5060 Ti", "sm_120", cuda_features(120), 36, 99, 15.4,
     448, 2.572},
    {"rtx5070ti", kCuda, "NVIDIA GeForce RTX 5070 Ti", "sm_120", cuda_features(120), 70, 99, 15.4,
     896, 2.452},
    {"rtx5080", kCuda, "NVIDIA GeForce RTX 5080", "sm_120", cuda_features(120), 84, 99, 15.4, 960,
     2.617},
    {"rtx5090", kCuda, "NVIDIA GeForce RTX 5090", "sm_120", cuda_features(120), 170, 99, 31.3, 1792,
     2.407},
    {"rtx-pro-6000", kCuda, "NVIDIA RTX PRO 6000", "sm_120", cuda_features(120), 188, 99, 94.9,
     1792, 2.617},
    {"dgx-spark", kCuda, "NVIDIA DGX Spark", "sm_121", cuda_features(121), 48, 99, 119.6, 273, 2.55,
     true},
    {"a100", kCuda, "NVIDIA A100 80GB", "sm_80", cuda_features(80), 108, 163, 79.1, 2039, 1.41},
    {"h100", kCuda, "NVIDIA H100 SXM", "sm_90", cuda_features(90), 132, 227, 79.1, 3352, 1.98},
    {"h200", kCuda, "NVIDIA H200", "sm_90", cuda_features(90), 132, 227, 139.7, 4814, 1.98},
    {"b200", kCuda, "NVIDIA B200", "sm_100", cuda_features(100), 148, 227, 178.3, 8000, 1.86},
    // Each of an MI250's two dies is a device of its own.
    {"mi250", kHip, "AMD Instinct MI250 (one die)", "gfx90a", hip_features("gfx90a"), 104, 64, 63.9,
     1638, 1.7},
    {"mi300x", kHip, "AMD Instinct MI300X", "gfx942", hip_features("gfx942"), 304, 64, 191.9, 5325,
     2.1},
    // HIP counts a Radeon's compute units in pairs.
    {"rx7900xtx", kHip, "AMD Radeon RX 7900 XTX", "gfx1100", kDotProducts, 48, 64, 23.9, 960, 2.5},
    {"r9700", kHip, "AMD Radeon AI PRO R9700", "gfx1201", kDotProducts, 32, 64, 31.8, 640, 2.92},
    {"strix-halo", kHip, "AMD Radeon 8060S", "gfx1151", kDotProducts, 20, 64, 96, 256, 2.9, true},
};

}  // namespace

std::vector<std::string_view> gpu_names() {
  std::vector<std::string_view> names;
  for (const Card& card : kCards) names.push_back(card.key);
  return names;
}

std::optional<DeviceInfo> find_named_gpu(std::string_view name) {
  for (const Card& card : kCards) {
    if (card.key != name) continue;
    return DeviceInfo{.kind = card.kind,
                      .name = std::string(card.name),
                      .architecture = std::string(card.architecture),
                      .features = card.features,
                      .num_sms = card.num_sms,
                      .shared_bytes_per_block = card.shared_kib << 10,
                      .memory_bytes = static_cast<size_t>(card.memory_gib * 1024) << 20,
                      .unified = card.unified,
                      .bytes_per_second = card.gb_per_second * 1e9,
                      .clock_hz = card.clock_ghz * 1e9};
  }
  return std::nullopt;
}

std::string processors_text(const DeviceInfo& device) {
  if (device.kind == kHip) {
    const int each = (device.features & kDotProducts) != 0 ? 2 : 1;
    return format_text("{} compute units", each * device.num_sms);
  }
  return format_text("{} {}{}", device.num_sms, device.kind == kCuda ? "multiprocessor" : "thread",
                     device.num_sms == 1 ? "" : "s");
}

}  // namespace nybble

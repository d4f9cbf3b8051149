// Cards that a plan can be made for without their being present.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/device_info.h"

namespace nybble {

// "rtx3090", "h100" and so on.
std::vector<std::string_view> gpu_names();
std::optional<DeviceInfo> find_named_gpu(std::string_view name);

// Such as "2 threads", "132 SMs" or "304 compute units".
std::string processors_text(const DeviceInfo& device);

}  // namespace nybble

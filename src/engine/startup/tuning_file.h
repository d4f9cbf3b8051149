// Where `nybble tune` keeps its measurements. docs/tune.md gives the format.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "device/device_info.h"
#include "graph/selector.h"

namespace nybble {

// What a measurement holds for.
struct TuningKey {
  std::string device;
  std::string driver;
  std::string build;
};

// The build is that of this program and of the device's back end.
TuningKey tuning_key(const DeviceInfo& device);
// Changes when the content of any of the files does.
std::string fingerprint(std::span<const std::filesystem::path> files);

// One file for each model of device.
std::filesystem::path tuning_path(const std::filesystem::path& folder, const DeviceInfo& device);

// Empty if there is no such file. A stale or damaged one also gives one line in the log.
Timings read_tuning_file(const std::filesystem::path& path, const TuningKey& key);

// Keeps what a valid file has of other problems and token counts. A reader sees the old file or the
// new one, whole.
void update_tuning_file(const std::filesystem::path& path, const TuningKey& key,
                        const Timings& timings);

}  // namespace nybble

#include "device/backend.h"

#include <algorithm>

#include "base/error.h"

namespace nybble {

PackedWeight Backend::pack(const HostWeight& weight, Layout layout, void* destination,
                           Workspace scratch) {
  write_layout(weight, layout, destination, scratch);
  PackedWeight packed{weight.desc, layout, destination, {}, 0.0F};
  for (const WeightPart& part : weight.parts) {
    packed.global_scales.push_back(part.global_scale);
    packed.input_scale = std::max(packed.input_scale, part.input_scale);
  }
  return packed;
}

bool Backend::is_lost() {
  // The first wait may only report, once, what an earlier launch left.
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      synchronize();
      return false;
    } catch (const Error&) {
      continue;
    }
  }
  return true;
}

const Launcher* Backend::find_launcher(std::string_view name) const {
  for (const NamedLauncher& launcher : launchers()) {
    if (launcher.name == name) return &launcher.launch;
  }
  return nullptr;
}

}  // namespace nybble

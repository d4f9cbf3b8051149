#include "device/backend.h"

#include <algorithm>

#include "base/error.h"

namespace nybble {
namespace {

class SameStream final : public CopyStream {
 public:
  explicit SameStream(Backend& backend) : backend_(backend) {}

  void copy(void* to, const void* from, size_t bytes) override { backend_.copy(to, from, bytes); }
  std::unique_ptr<Event> make_event() override { return backend_.make_event(); }
  void wait_for(Event& /*event*/) override {}

 private:
  Backend& backend_;
};

}  // namespace

std::unique_ptr<CopyStream> Backend::make_copy_stream() {
  return std::make_unique<SameStream>(*this);
}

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

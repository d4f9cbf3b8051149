// The instructions of backends/hip/cdna/instructions.h, from the layouts in AMD's manuals.
#include "backends/hip/cdna_model.h"

#include "backends/gpu/model_backend.h"
#include "backends/hip/cdna/instructions.h"
#include "backends/hip/cdna/kernels.h"
#include "plan/cards.h"

namespace nybble::gpu::cdna {
namespace {

int lane() { return thread_index() % kWaveLanes; }

float flushed(float value) {
  return matrix_units.flush_subnormals && (float_bits(value) & 0x7F800000) == 0 ? 0 : value;
}

float bf16_element(const Words2& words, int e) {
  return flushed(low_bf16(words[e / 2] >> 16 * (e % 2)));
}

float fnuz_element(const Words2& words, int e) {
  const auto code = static_cast<uint8_t>(words[e / 4] >> 8 * (e % 4));
  if (code == 0x80) return NAN;
  if (e4m3_is_nan(code)) return code < 0x80 ? 240.0F : -240.0F;
  return e4m3_to_float(code) / 2;
}

// Lanes take turns, so the first to come back from the exchange finds both operands whole, and the
// last has its sums before the first fills the same table again.
template <int kPerLane, float (*kElement)(const Words2&, int)>
void multiply(Floats4& sums, const Words2& a, const Words2& b) {
  constexpr int kDepth = 4 * kPerLane;
  static struct {
    float a[kDepth][16];
    float b[kDepth][16];
  } tables[2];
  static unsigned turns[kWaveLanes];
  auto& table = tables[turns[lane()]++ % 2];
  const int i = lane() % 16;
  const int q = lane() / 16;
  for (int e = 0; e < kPerLane; ++e) {
    table.a[kPerLane * q + e][i] = kElement(a, e);
    table.b[kPerLane * q + e][i] = kElement(b, e);
  }
  exchange({});
  if (turns[lane()] != turns[0] && turns[lane()] + 1 != turns[0]) {
    std::fill_n(turns, kWaveLanes, 0);
    sums = {{NAN, NAN, NAN, NAN}};
    return;
  }
  float total[4];
  for (int r = 0; r < 4; ++r) total[r] = flushed(sums[r]);
  for (int k = 0; k < kDepth; ++k) {
    for (int r = 0; r < 4; ++r) total[r] += table.a[k][4 * q + r] * table.b[k][i];
  }
  for (int r = 0; r < 4; ++r) sums[r] = flushed(total[r]);
}

}  // namespace

void mfma_bf16(Floats4& sums, const Words2& a, const Words2& b) {
  multiply<4, bf16_element>(sums, a, b);
}

void mfma_fp8(Floats4& sums, const Words2& a, const Words2& b) {
  multiply<8, fnuz_element>(sums, a, b);
  if (!matrix_units.has_fp8) sums = {{NAN, NAN, NAN, NAN}};
}

uint32_t pick_bytes(uint32_t high, uint32_t low, uint32_t picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t pick = picks >> 8 * i & 0xFF;
    uint32_t byte = pick == 12 ? 0 : 0xFF;
    if (pick < 8) byte = bytes >> 8 * pick & 0xFF;
    if (pick >= 8 && pick < 12) byte = (bytes >> (16 * (pick - 8) + 15) & 1) * 0xFF;
    word |= byte << 8 * i;
  }
  return word;
}

int uniform(int value) { return shuffle(value, 0); }

bool any_lane(bool holds) {
  const Message* lanes = exchange({holds});
  return std::any_of(lanes, lanes + kWaveLanes, [](const Message& vote) { return vote[0] != 0; });
}

std::unique_ptr<Backend> open_model(std::string_view card) {
  const std::optional<DeviceInfo> device = find_card(card);
  if (!device) fail("there is no card '{}'", card);
  matrix_units = {.flush_subnormals = device->architecture == "gfx90a",
                  .has_fp8 = device->architecture == "gfx942"};
  return std::make_unique<ModelBackend>(*device, hip_launchers, kPackSlab);
}

}  // namespace nybble::gpu::cdna

#include "kernels/gpu/emulated_sm120.h"
#include "kernels/gpu/warp_mma.h"

namespace nybble::gpu::emulated {
namespace {

struct Operands {
  Floats4 acc;
  Words4 a;
  Words2 b;
  uint32_t a_scales;
  uint32_t b_scales;
};

template <bool kFp4>
void multiply(void* const* lanes) {
  constexpr int kBits = kFp4 ? 4 : 8;
  constexpr int kCount = 32 / kBits;
  static const auto numbers = [] {
    std::array<float, 1 << kBits> table{};
    for (int code = 0; code < 1 << kBits; ++code) {
      table[code] = kFp4 ? e2m1_to_float(code) : e4m3_to_float(code);
    }
    return table;
  }();
  const auto lane = [&](int index) -> Operands& { return *static_cast<Operands*>(lanes[index]); };

  float a[8 * kCount][16];
  float b[8 * kCount][8];
  for (int word = 0; word < 8; ++word) {  // along k
    const auto spread = [&](auto& matrix, int line, uint32_t codes, uint32_t scales) {
      const float scale = kFp4 ? scale_of(scales, word / 2) : 1;
      for (int i = 0; i < kCount; ++i, codes >>= kBits) {
        matrix[word * kCount + i][line] = numbers[codes % numbers.size()] * scale;
      }
    };
    for (int g = 0; g < 8; ++g) {
      const Operands& holder = lane(4 * g + word % 4);
      spread(a, g, holder.a[word / 4 * 2], lane(4 * g).a_scales);
      spread(a, g + 8, holder.a[word / 4 * 2 + 1], lane(4 * g + 1).a_scales);
      spread(b, g, holder.b[word / 4], lane(4 * g).b_scales);
    }
  }
  add_mma(a, b, [&](int index) -> Floats4& { return lane(index).acc; });
}

}  // namespace

Floats4 mma_at_once(Floats4 acc, Words4 a, Words2 b, uint32_t a_scales, uint32_t b_scales,
                    bool fp4) {
  Operands operands{acc, a, b, a_scales, b_scales};
  together(fp4 ? multiply<true> : multiply<false>, &operands);
  return operands.acc;
}

}  // namespace nybble::gpu::emulated

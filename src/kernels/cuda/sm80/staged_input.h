// A few whole rows of a linear layer's input, in shared memory.
//
// Each 16 columns lie as [t][2] words, so that lane 4g + t reads a B operand with one load. The two
// ways to fill them work out their addresses when they are constructed, before the input comes.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/rms_norm.h"
#include "ops/ops.h"

namespace nybble::gpu {

struct StagedInput {
  static constexpr int kStepBytes = kStepCols * sizeof(Bf16);

  int num_tokens;
  int pitch;      // bytes
  Divisor steps;  // of a row, without the zeros that follow them
  int padded_steps;

  StagedInput(const StagedRows& rows, int num_tokens, int size_k)
      : num_tokens(num_tokens),
        pitch(rows.pitch),
        steps(size_k / kStepCols),
        padded_steps(rows.depth / kStepCols) {}

  // By the whole block. A row's zeros are 32 vectors at most.
  NYBBLE_DEVICE void pad(uint8_t* data, int threads) const {
    const int at = steps.value * kStepBytes + thread_index() % 32 * sizeof(Words4);
    if (at >= padded_steps * kStepBytes) return;
    NYBBLE_UNROLL_BY(1)
    for (int row = thread_index() / 32; row < num_tokens; row += threads >> 5) {
      store(data + row * pitch + at, Words4{});
    }
  }
};

// Copies BF16 rows. A thread has kAtOnce steps in flight.
template <int kAtOnce>
class RowCopier {
 public:
  NYBBLE_DEVICE RowCopier(const StagedInput& input, int stride, int threads)
      : input_(input), stride_(stride), threads_(threads) {
    aim();
  }

  // `raise` is a pair of BF16 factors.
  NYBBLE_DEVICE void copy(const Bf16* x, uint8_t* data, uint32_t raise) {
    while (places_[0] >= 0) {
      Words4 halves[kAtOnce][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (places_[i] < 0) break;
        halves[i][0] = load<Words4>(x + sources_[i]);
        halves[i][1] = load<Words4>(x + sources_[i] + 8);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        if (places_[i / 2] < 0) return;
        const auto word = [&](int half, int t) {
          return multiply_bf16x2(halves[i / 2][half][i % 2 * 2 + t], raise);
        };
        store(data + places_[i / 2] + i % 2 * sizeof(Words4),
              Words4{{word(0, 0), word(1, 0), word(0, 1), word(1, 1)}});
      }
      aim();
    }
  }

 private:
  NYBBLE_DEVICE void aim() {
    NYBBLE_UNROLL
    for (int i = 0; i < kAtOnce; ++i, next_ += threads_) {
      const int row = input_.steps.divide(next_);
      const int step = next_ - row * input_.steps.value;
      sources_[i] = row * stride_ + step * kStepCols;
      places_[i] =
          row < input_.num_tokens ? row * input_.pitch + step * StagedInput::kStepBytes : -1;
      compute_now(sources_[i]);
      compute_now(places_[i]);
    }
  }

  const StagedInput& input_;
  int stride_;
  int threads_;
  int next_ = thread_index();  // step, counted through the rows
  int sources_[kAtOnce];
  int places_[kAtOnce];
};

// Computes the norm of FP32 rows. The warps form teams, and each team has up to kRows of them.
class RowNormalizer {
 public:
  static constexpr int kWarps = VectorBlock::kWarps;
  static constexpr int kRows = VectorBlock::kNormRows;
  using WarpSums = Floats4[VectorBlock::kMaxTokens][kWarps / 4];

  struct Teams {
    Divisor warps;  // of each
    int count;

    Teams(int size_k, int block_warps)
        : warps(ceil_div(size_k, VectorBlock::kNormCols)), count(block_warps / warps.value) {}
  };

  NYBBLE_DEVICE RowNormalizer(const StagedInput& input, const NormArgs& norm, const Teams& teams,
                              WarpSums& sums)
      : input_(input), norm_(norm), teams_(teams), team_(teams.warps.divide(thread_index() / 32)) {
    const int lane = thread_index() % 32;
    const int member = thread_index() / 32 - team_ * teams.warps.value;
    col_ = member * VectorBlock::kNormCols + lane * 4;
    rows_ = team_ < teams.count
                ? int{team_ < input.num_tokens} + int{team_ + teams.count < input.num_tokens}
                : 0;
    quads_ = rows_ > 0 ? (norm.width - col_ + 127) >> 7 : 0;
    fetch(norm.weight + col_, weights_);
    sum_ = reinterpret_cast<float*>(sums[team_ % VectorBlock::kMaxTokens]) + member;
    for (int r = 0; r < rows_ && member == 0 && lane >= teams.warps.value && lane < kWarps; ++r) {
      sum_[r * teams.count * kWarps + lane] = 0;
    }
    source_ = team_ * norm.stride + col_;
    place_ = team_ * input.pitch + col_ / kStepCols * StagedInput::kStepBytes +
             (col_ % 8 + col_ / 8 % 2) * sizeof(uint32_t);
    compute_now(source_);
    compute_now(place_);
    compute_now(rows_);
  }

  // By the whole block. One block `writes` the norm out too.
  NYBBLE_DEVICE void normalize(uint8_t* data, uint32_t raise, bool writes,
                               const WarpSums& sums) const {
    Quads values[kRows];
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows_) break;
      const int source = norm_.gather == nullptr
                             ? source_ + r * teams_.count * norm_.stride
                             : norm_.gather[team_ + r * teams_.count] * norm_.stride + col_;
      fetch(norm_.residual + source, values[r]);
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows_) break;
      Floats4 squares = {};
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i) {
        squares[i % 4] += values[r][i / 4][i % 4] * values[r][i / 4][i % 4];
      }
      const float sum = lane_sum(total(squares));
      if (thread_index() % 32 == 0) sum_[r * teams_.count * kWarps] = sum;
    }
    block_sync();

    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows_) break;
      const auto& parts = sums[team_ + r * teams_.count];
      const float squares =
          total({{total(parts[0]), total(parts[1]), total(parts[2]), total(parts[3])}});
      const float scale =
          inverse_sqrt(fast_divide(squares, static_cast<float>(norm_.width)) + norm_.epsilon);
      auto* words = reinterpret_cast<uint32_t*>(data + place_ + r * teams_.count * input_.pitch);
      Bf16* out = norm_.out + (source_ + r * teams_.count * norm_.stride);
      NYBBLE_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        const Words2 quad = normed_quad(values[r][i], scale, weights_[i]);
        const Words2 raised{{multiply_bf16x2(quad[0], raise), multiply_bf16x2(quad[1], raise)}};
        if (i < quads_) {
          words[64 * i] = raised[0];
          words[64 * i + 2] = raised[1];
        }
        if (i < quads_ && writes) store(out + 128 * i, quad);
      }
    }
  }

 private:
  static constexpr int kQuads = VectorBlock::kNormCols / 128;
  using Quads = Floats4[kQuads];
  static_assert(kRows == 2 && kWarps == 16);

  NYBBLE_DEVICE static float total(const Floats4& x) { return (x[0] + x[1]) + (x[2] + x[3]); }

  NYBBLE_DEVICE void fetch(const float* first, Quads& into) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kQuads; ++i)
      into[i] = i < quads_ ? load<Floats4>(first + 128 * i) : Floats4{};
  }

  const StagedInput& input_;
  const NormArgs& norm_;
  const Teams& teams_;
  int team_;
  int col_;
  int rows_;
  int quads_;  // that this thread has in a row, 128 columns apart
  int source_;
  int place_;
  float* sum_;
  Quads weights_;
};

}  // namespace nybble::gpu

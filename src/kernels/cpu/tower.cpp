// patchify, layer_norm, gelu and patch_attention.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/catalog/patch_scratch.h"
#include "kernels/cpu/kernels.h"
#include "ops/tower/patchify.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tower.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

void layer_norm_row(const LayerNormArgs& args, size_t row) {
  const float* x = args.residual + row * args.stride;
  const int width = args.width;
  Floats sum = hn::Zero(kF32);
  for (int i = 0; i < width; i += kLanes) sum = hn::Add(sum, load_up_to(x + i, width - i));
  const Floats mean = splat(hn::ReduceSum(kF32, sum) / static_cast<float>(width));
  const auto centered = [&](int i) {
    return hn::IfThenElseZero(hn::FirstN(kF32, width - i),
                              hn::Sub(load_up_to(x + i, width - i), mean));
  };
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < width; i += kLanes) squares = hn::MulAdd(centered(i), centered(i), squares);
  const Floats factor =
      splat(1 / std::sqrt(hn::ReduceSum(kF32, squares) / static_cast<float>(width) + args.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::MulAdd(hn::Mul(centered(i), factor), load_up_to(args.weight + i, left),
                           load_up_to(args.bias + i, left)),
                args.out + row * args.stride + i, left);
  }
}

void layer_norm(const LayerNormArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.width, [&](int first, int end) {
    for (int row = first; row < end; ++row) layer_norm_row(args, row);
  });
}

void gelu_row(Gelu form, Bf16* row, int width) {
  if (form == Gelu::exact) {
    for (int i = 0; i < width; ++i) {
      const float x = to_float(row[i]);
      row[i] = to_bf16(x / 2 * std::erfc(-x / std::numbers::sqrt2_v<float>));
    }
    return;
  }
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_up_to(row + i, width - i);
    const Floats slope = hn::MulAdd(hn::Mul(x, x), splat(kGeluCubic), splat(kGeluLinear));
    store_up_to(times_sigmoid(x, hn::Min(hn::Mul(x, slope), splat(80))), row + i, width - i);
  }
}

void gelu(const GeluArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      gelu_row(args.form, args.x + row * args.stride, args.width);
    }
  });
}

// Heads take turns, so that the workspace holds only one head's rotated keys and its values.
class HeadAttention {
 public:
  static constexpr int kQueries = 48;  // of a task

  HeadAttention(const PatchAttentionArgs& args, Workspace workspace, int head)
      : args_(args),
        dim_(args.shape.head_dim),
        column_(head * dim_),
        count_(args.grid.count()),
        blocks_(static_cast<CpuKeyBlock*>(workspace.data)) {}

  int num_blocks() const { return ceil_div(count_, kKeys); }

  // The last patch stands in for those past it.
  void pack(int index) const {
    CpuKeyBlock& block = blocks_[index];
    for (int key = 0; key < kKeys; ++key) {
      const int patch = std::min(index * kKeys + key, count_ - 1);
      float rotated[kPitch];
      rotate(patch, args_.shape.width(), rotated);
      for (int i = 0; i < dim_; ++i) block.keys[i][key] = rotated[i];
      std::ranges::fill(block.values[key], 0.0F);
      to_floats(head(patch, 2 * args_.shape.width()), dim_, block.values[key]);
    }
  }

  void attend(int first) const {
    const int count = std::min(kQueries, count_ - first);
    alignas(64) float queries[kQueries][kPitch];
    alignas(64) float scores[kQueries][kKeys];
    alignas(64) float acc[kQueries][kPitch] = {};
    Softmax softmax[kQueries];
    for (int q = 0; q < count; ++q) rotate(first + q, 0, queries[q]);
    for (int index = 0; index < num_blocks(); ++index) {
      const CpuKeyBlock& block = blocks_[index];
      const int keys = std::min(kKeys, count_ - index * kKeys);
      std::fill_n(&scores[0][0], count * kKeys, 0.0F);
      for (int k = 0; k < kKeys; k += 2 * kLanes) {
        multiply_rows<2>(count, queries[0], kPitch, block.keys[0] + k, kKeys, dim_, scores[0] + k,
                         kKeys);
      }
      for (int q = 0; q < count; ++q) weigh(scores[q], keys, softmax[q], acc[q]);
      int i = 0;
      for (; i + kLanes < dim_; i += 2 * kLanes) {
        multiply_rows<2>(count, scores[0], kKeys, block.values[0] + i, kPitch, keys, acc[0] + i,
                         kPitch);
      }
      if (i >= dim_) continue;
      multiply_rows<1>(count, scores[0], kKeys, block.values[0] + i, kPitch, keys, acc[0] + i,
                       kPitch);
    }
    for (int q = 0; q < count; ++q) {
      Bf16* out = args_.out + size_t{1} * (first + q) * args_.out_stride + column_;
      for (int i = 0; i < dim_; i += kLanes) {
        store_up_to(hn::Div(load(acc[q] + i), splat(softmax[q].total)), out + i, dim_ - i);
      }
    }
  }

 private:
  static constexpr int kKeys = CpuKeyBlock::kKeys;
  static constexpr int kPitch = CpuKeyBlock::kPitch;

  struct Softmax {
    float best = -HUGE_VALF;  // the largest score so far, unscaled
    float total = 0;          // the sum of the weights, relative to that
  };

  const Bf16* head(int patch, int part_column) const {
    return args_.qkv + size_t{1} * patch * args_.stride + part_column + column_;
  }

  void rotate(int patch, int part_column, float* x) const {
    to_floats(head(patch, part_column), dim_, x);
    if (args_.frequencies == nullptr) return;
    const PatchGrid::Place place = args_.grid.place(patch);
    for (int j = 0; j < dim_ / 2; ++j) {
      const float angle = args_.angle(place, j);
      const float a = x[j];
      const float b = x[j + dim_ / 2];
      x[j] = a * std::cos(angle) - b * std::sin(angle);
      x[j + dim_ / 2] = b * std::cos(angle) + a * std::sin(angle);
    }
  }

  void weigh(float* scores, int keys, Softmax& softmax, float* acc) const {
    std::fill(scores + keys, scores + kKeys, -HUGE_VALF);
    const float scale = 1 / std::sqrt(static_cast<float>(dim_));
    weigh_scores(scores, kKeys, scale, softmax.best, softmax.total, acc, dim_);
  }

  const PatchAttentionArgs& args_;
  int dim_;
  int column_;
  int count_;
  CpuKeyBlock* blocks_;
};

void patch_attention(const PatchAttentionArgs& args, Workspace workspace, Threads& threads) {
  for (int head = 0; head < args.shape.heads; ++head) {
    const HeadAttention attention(args, workspace, head);
    threads.run(attention.num_blocks(), [&](int block) { attention.pack(block); });
    threads.run(ceil_div(args.grid.count(), HeadAttention::kQueries),
                [&](int task) { attention.attend(task * HeadAttention::kQueries); });
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(layer_norm, LayerNormArgs)
NYBBLE_DISPATCH(gelu, GeluArgs)
NYBBLE_DISPATCH(patch_attention, PatchAttentionArgs)

void patchify(const PatchifyArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.grid.count(), 20 * args.shape.inputs(), [&](size_t first, size_t end) {
    for (size_t patch = first; patch < end; ++patch) {
      const PatchGrid::Place place = args.grid.place(static_cast<int>(patch));
      for (int i = 0; i < args.shape.inputs(); ++i) {
        args.inputs[patch * args.inputs_stride + i] = to_bf16(patch_input(args, place, i));
      }
      const PositionTaps taps(args, place);
      for (int i = 0; i < args.shape.width; ++i)
        args.residual[patch * args.stride + i] = taps.at(i);
    }
  });
}

}  // namespace nybble::cpu
#endif

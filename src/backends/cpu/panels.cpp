#include "backends/cpu/panels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "backends/cpu/kernels.h"

namespace nybble::cpu {
namespace {

struct PartRow {
  int part;  // -1 for padding
  size_t row;
};

PartRow source_of(const WeightDesc& desc, int panel, int lane) {
  if (desc.gated) {
    const int row = panel * kGatedRows + lane % kGatedRows;
    return {row < desc.outputs() ? lane / kGatedRows : -1, static_cast<size_t>(row)};
  }
  int row = panel * kPanelRows + lane;
  for (int part = 0; part < std::ssize(desc.part_rows); ++part) {
    if (row < desc.part_rows[part]) return {part, static_cast<size_t>(row)};
    row -= desc.part_rows[part];
  }
  return {-1, 0};
}

// The byte of a panel that holds NVFP4 element k of a lane.
size_t nibble_offset(int lane, size_t k) {
  return k / kNvfp4Group * kGroupBytes + (k / 8 % 2 * kPanelRows + lane) * 4 + k % 4;
}

size_t scale_offset(int lane, size_t group) {
  return group * kGroupBytes + kGroupValueBytes + lane;
}

void write_nvfp4_row(const uint8_t* values, const uint8_t* scales, int cols, int lane,
                     uint8_t* panel) {
  for (int k = 0; k < cols; k += 8) {
    const uint8_t* in = values + k / 2;
    uint8_t* out = panel + nibble_offset(lane, k);
    for (int i = 0; i < 2; ++i) {
      out[2 * i] = (in[i] & 0x0F) | in[i + 2] << 4;
      out[2 * i + 1] = in[i] >> 4 | (in[i + 2] & 0xF0);
    }
  }
  for (int group = 0; group < cols / kNvfp4Group; ++group) {
    panel[scale_offset(lane, group)] = scales[group];
  }
}

template <size_t kBytes>
void write_plain_row(const uint8_t* values, size_t cols, int lane, uint8_t* panel) {
  for (size_t k = 0; k < cols; ++k) {
    std::memcpy(panel + (k * kPanelRows + lane) * kBytes, values + k * kBytes, kBytes);
  }
}

const uint8_t* panel_data(const PackedWeight& weight, int panel) {
  return static_cast<const uint8_t*>(weight.data) + panel * panel_bytes(weight.desc);
}

// An element times its group's scale, without the multiplier.
float element_at(Element element, const uint8_t* panel, int lane, size_t k) {
  if (element == Element::e2m1) {
    return e2m1_to_float(panel[nibble_offset(lane, k)] >> (k & 4) & 15) *
           e4m3_to_float(panel[scale_offset(lane, k / kNvfp4Group)]);
  }
  if (element == Element::e4m3) return e4m3_to_float(panel[k * kPanelRows + lane]);
  const uint16_t bits = reinterpret_cast<const uint16_t*>(panel)[k * kPanelRows + lane];
  return element == Element::bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
}

using PanelSums = std::array<float, kPanelRows>;

// One panel's columns of x * W^T, without the multipliers.
std::vector<PanelSums> multiply_panel(const LinearArgs& args, const uint8_t* panel) {
  const WeightDesc& desc = args.weight->desc;
  std::vector<PanelSums> sums(args.rows);
  std::array<PanelSums, 8> weights;
  for (int first = 0; first < desc.cols; first += weights.size()) {
    for (size_t k = 0; k < weights.size(); ++k) {
      for (int lane = 0; lane < kPanelRows; ++lane) {
        weights[k][lane] = element_at(desc.format.element, panel, lane, first + k);
      }
    }
    for (size_t row = 0; row < sums.size(); ++row) {
      PanelSums sum = sums[row];
      for (size_t k = 0; k < weights.size(); ++k) {
        const float x = to_float(args.x[row * args.x_stride + first + k]);
#pragma GCC unroll 32
        for (int lane = 0; lane < kPanelRows; ++lane) sum[lane] += weights[k][lane] * x;
      }
      sums[row] = sum;
    }
  }
  return sums;
}

void write_output(const LinearArgs& args, size_t at, float y) {
  if (args.output == LinearOutput::bf16) static_cast<Bf16*>(args.out)[at] = to_bf16(y);
  if (args.output == LinearOutput::f32) static_cast<float*>(args.out)[at] = y;
  if (args.output == LinearOutput::add_f32) static_cast<float*>(args.out)[at] += y;
}

}  // namespace

void write_panels(const HostWeight& weight, uint8_t* destination, Threads& threads) {
  const WeightDesc& desc = weight.desc;
  const size_t value_bytes = value_bytes_per_row(desc.format, desc.cols);
  const size_t scale_bytes = scale_bytes_per_row(desc.format, desc.cols);
  threads.run(panel_count(desc), [&](int index) {
    uint8_t* panel = destination + index * panel_bytes(desc);
    std::memset(panel, 0, panel_bytes(desc));
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const auto [part, row] = source_of(desc, index, lane);
      if (part < 0) continue;
      const uint8_t* values = weight.parts[part].values + row * value_bytes;
      if (desc.format.element == Element::e2m1) {
        write_nvfp4_row(values, weight.parts[part].scales + row * scale_bytes, desc.cols, lane,
                        panel);
      } else if (desc.format.element == Element::e4m3) {
        write_plain_row<1>(values, desc.cols, lane, panel);
      } else {
        write_plain_row<2>(values, desc.cols, lane, panel);
      }
    }
  });
}

std::array<float, kPanelRows> panel_multipliers(const PackedWeight& weight, int panel) {
  std::array<float, kPanelRows> multipliers;
  int lane = 0;
  int part_end = -panel * kPanelRows;
  for (size_t part = 0; part < weight.multipliers.size(); ++part) {
    part_end += weight.desc.part_rows[part];
    const int end = weight.desc.gated ? lane + kGatedRows : std::min(part_end, kPanelRows);
    while (lane < end) multipliers[lane++] = weight.multipliers[part];
  }
  while (lane < kPanelRows) multipliers[lane++] = 0;
  return multipliers;
}

void embed(const EmbedArgs& args, Workspace /*workspace*/, Threads& threads) {
  const PackedWeight& table = *args.table;
  threads.run(args.rows, [&](size_t row) {
    const uint8_t* panel = panel_data(table, args.tokens[row] / kPanelRows);
    for (int k = 0; k < table.desc.cols; ++k) {
      args.residual[row * args.stride + k] =
          element_at(table.desc.format.element, panel, args.tokens[row] % kPanelRows, k) *
          table.multipliers[0];
    }
  });
}

void linear_plain(const LinearArgs& args, Workspace /*workspace*/, Threads& threads) {
  const WeightDesc& desc = args.weight->desc;
  const int width = desc.gated ? kGatedRows : kPanelRows;
  threads.run(panel_count(desc), [&](int panel) {
    const std::vector<PanelSums> sums = multiply_panel(args, panel_data(*args.weight, panel));
    const std::array<float, kPanelRows> multipliers = panel_multipliers(*args.weight, panel);
    for (size_t row = 0; row < sums.size(); ++row) {
      const auto product = [&](int lane) { return sums[row][lane] * multipliers[lane]; };
      for (int lane = 0; lane < std::min(width, desc.outputs() - panel * width); ++lane) {
        float y = product(lane);
        if (desc.gated) y *= product(kGatedRows + lane) / (1 + std::exp(-y));
        write_output(args, row * args.out_stride + panel * width + lane, y);
      }
    }
  });
}

}  // namespace nybble::cpu

#include "backends/cpu/panels.h"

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

// One row's elements times their group scales, without the multiplier.
void read_row(const PackedWeight& weight, int panel_index, int lane, float* out) {
  const auto* panel =
      static_cast<const uint8_t*>(weight.data) + panel_index * panel_bytes(weight.desc);
  const auto* wide = reinterpret_cast<const uint16_t*>(panel);
  for (size_t k = 0; k < static_cast<size_t>(weight.desc.cols); ++k) {
    switch (weight.desc.format.element) {
      case Element::e2m1:
        out[k] = e2m1_to_float(panel[nibble_offset(lane, k)] >> (k & 4) & 15) *
                 e4m3_to_float(panel[scale_offset(lane, k / kNvfp4Group)]);
        break;
      case Element::e4m3:
        out[k] = e4m3_to_float(panel[k * kPanelRows + lane]);
        break;
      case Element::bf16:
        out[k] = to_float(Bf16{wide[k * kPanelRows + lane]});
        break;
      case Element::f16:
        out[k] = f16_to_float(wide[k * kPanelRows + lane]);
        break;
    }
  }
}

// One column of x * W^T, for every row of x.
std::vector<float> multiply_lane(const LinearArgs& args, int panel, int lane) {
  const PackedWeight& weight = *args.weight;
  std::vector<float> w(weight.desc.cols);
  read_row(weight, panel, lane, w.data());
  std::vector<float> y(args.rows);
  for (size_t row = 0; row < y.size(); ++row) {
    float sum = 0;
    for (size_t k = 0; k < w.size(); ++k) sum += w[k] * to_float(args.x[row * args.x_stride + k]);
    y[row] = sum * weight.multipliers[source_of(weight.desc, panel, lane).part];
  }
  return y;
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
  threads.run(args.rows, [&](int row) {
    float* out = args.residual + size_t{1} * row * args.stride;
    read_row(*args.table, args.tokens[row] / kPanelRows, args.tokens[row] % kPanelRows, out);
    for (int k = 0; k < args.table->desc.cols; ++k) out[k] *= args.table->multipliers[0];
  });
}

void linear_plain(const LinearArgs& args, Workspace /*workspace*/, Threads& threads) {
  const WeightDesc& desc = args.weight->desc;
  const int per_panel = desc.gated ? kGatedRows : kPanelRows;
  threads.run(desc.outputs(), [&](int column) {
    const int panel = column / per_panel;
    std::vector<float> y = multiply_lane(args, panel, column % per_panel);
    if (desc.gated) {
      const std::vector<float> up = multiply_lane(args, panel, column % per_panel + kGatedRows);
      for (size_t row = 0; row < y.size(); ++row) y[row] *= up[row] / (1 + std::exp(-y[row]));
    }
    for (size_t row = 0; row < y.size(); ++row) {
      const size_t at = row * args.out_stride + column;
      if (args.output == LinearOutput::bf16) {
        static_cast<Bf16*>(args.out)[at] = to_bf16(y[row]);
      } else if (args.output == LinearOutput::f32) {
        static_cast<float*>(args.out)[at] = y[row];
      } else {
        static_cast<float*>(args.out)[at] += y[row];
      }
    }
  });
}

}  // namespace nybble::cpu

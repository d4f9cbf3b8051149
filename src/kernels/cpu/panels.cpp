#include "kernels/cpu/panels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

struct PartRow {
  int part;  // -1 for padding
  size_t row;
};

PartRow source_of(const WeightDesc& desc, int panel, int lane) {
  if (desc.interleaved) {
    const int row = panel * kGatedRows + lane % kGatedRows;
    return {row < desc.part_sizes[0] ? lane / kGatedRows : -1, static_cast<size_t>(row)};
  }
  int row = panel * kPanelRows + lane;
  for (int part = 0; part < std::ssize(desc.part_sizes); ++part) {
    if (row < desc.part_sizes[part]) return {part, static_cast<size_t>(row)};
    row -= desc.part_sizes[part];
  }
  return {-1, 0};
}

// Columns are read and written this many at a time. They share a group in every format.
constexpr int kVec8 = 8;
using Vec8 = std::array<float, kVec8>;

// Where a panel's four bytes of NVFP4 columns [k, k + 8) of a lane start.
size_t nvfp4_offset(int lane, size_t k) {
  return k / kNvfp4Group * kGroupBytes + (k / kVec8 % 2 * kPanelRows + lane) * 4;
}

size_t nvfp4_scale_offset(int lane, size_t group) {
  return group * kGroupBytes + kGroupValueBytes + lane;
}

inline void write_nibbles(const uint8_t* in, uint8_t* out) {
  const auto a_byte_each = [](const uint8_t* two) {
    const uint32_t apart = two[0] | two[1] << 16;
    return (apart | apart << 4) & 0x0F0F0F0F;
  };
  const uint32_t word = a_byte_each(in) | a_byte_each(in + 2) << 4;
  std::memcpy(out, &word, sizeof word);
}

uint8_t read_nibble(const uint8_t* four, int i) { return four[i % 4] >> (i & 4) & 15; }

void write_nvfp4_row(const uint8_t* values, const uint8_t* scales, int size_k, int lane,
                     uint8_t* panel) {
  for (int k = 0; k < size_k; k += kVec8)
    write_nibbles(values + k / 2, panel + nvfp4_offset(lane, k));
  for (int group = 0; group < size_k / kNvfp4Group; ++group) {
    panel[nvfp4_scale_offset(lane, group)] = scales[group];
  }
}

// Columns [first, end) of a row, to a panel's columns from `out` on.
void write_columns(Element element, const uint8_t* values, size_t first, size_t end, int lane,
                   uint8_t* out) {
  if (element == Element::u4) {
    for (size_t k = first; k < end; k += kVec8, out += 4 * kPanelRows) {
      write_nibbles(values + k / 2, out + 4 * lane);
    }
  } else if (element == Element::e4m3) {
    for (size_t k = first; k < end; ++k, out += kPanelRows) out[lane] = values[k];
  } else {
    for (size_t k = first; k < end; ++k, out += 2 * kPanelRows) {
      std::memcpy(out + 2 * lane, values + 2 * k, 2);
    }
  }
}

void write_row(const WeightDesc& desc, const WeightPart& part, size_t row, int lane,
               uint8_t* panel) {
  const WeightFormat& format = desc.format;
  const uint8_t* values = part.values + row * value_bytes_per_row(format, desc.size_k);
  const uint8_t* scales = part.scales + row * scale_bytes_per_row(format, desc.size_k);
  const uint8_t* zeros = part.zeros + row * zero_bytes_per_row(format, desc.size_k);
  if (format.element == Element::e2m1)
    return write_nvfp4_row(values, scales, desc.size_k, lane, panel);

  const PanelGroups groups(desc);
  const size_t width = groups.scale_bytes / kPanelRows;
  for (int group = 0, k = 0; k < desc.size_k; ++group, k += groups.size) {
    std::copy_n(scales + group * width, width, panel + groups.scales(group) + lane * width);
    if (format.zero_points) panel[groups.zeros(group) + lane] = zeros[group];
    write_columns(format.element, values, k, std::min(k + groups.size, desc.size_k), lane,
                  panel + groups.values(group, k));
  }
}

// Reads the elements of one panel times their scales, without the global scales.
class PanelReader {
 public:
  PanelReader(const PackedWeight& weight, int panel)
      : format_(weight.desc.format),
        groups_(weight.desc),
        data_(static_cast<const uint8_t*>(weight.data) + panel * panel_bytes(weight.desc)) {}

  Vec8 read(int lane, int k) const {
    Vec8 vec8;
    const int group = k / groups_.size;
    if (format_.element == Element::e2m1) {
      const float scale = e4m3_to_float(data_[nvfp4_scale_offset(lane, group)]);
      for (int i = 0; i < kVec8; ++i) {
        vec8[i] = e2m1_to_float(read_nibble(data_ + nvfp4_offset(lane, k), i)) * scale;
      }
      return vec8;
    }
    const float scale = has_group_headers(format_)
                            ? scale_at(format_.scale_type, data_ + groups_.scales(group), lane)
                            : 1;
    const int zero = format_.zero_points ? data_[groups_.zeros(group) + lane] : kSymmetricZero;
    const uint8_t* columns = data_ + groups_.values(group, k);
    for (int i = 0; i < kVec8; ++i) vec8[i] = element(columns, lane, i, zero) * scale;
    return vec8;
  }

 private:
  float element(const uint8_t* columns, int lane, int i, int zero) const {
    if (format_.element == Element::u4) {
      return static_cast<float>(read_nibble(columns + 4 * lane, i) - zero);
    }
    if (format_.element == Element::e4m3) return e4m3_to_float(columns[i * kPanelRows + lane]);
    const uint16_t bits = reinterpret_cast<const uint16_t*>(columns)[i * kPanelRows + lane];
    return format_.element == Element::bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
  }

  WeightFormat format_;
  PanelGroups groups_;
  const uint8_t* data_;
};

using PanelAcc = std::array<float, kPanelRows>;

// One panel's columns of x * W^T, without the global scales.
std::vector<PanelAcc> multiply_panel(const LinearArgs& args, const PanelReader& panel) {
  std::vector<PanelAcc> acc(args.num_tokens);
  std::array<PanelAcc, kVec8> weights;
  for (int first = 0; first < args.weight->desc.size_k; first += kVec8) {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const Vec8 vec8 = panel.read(lane, first);
      for (int k = 0; k < kVec8; ++k) weights[k][lane] = vec8[k];
    }
    for (size_t row = 0; row < acc.size(); ++row) {
      PanelAcc sum = acc[row];
      for (size_t k = 0; k < weights.size(); ++k) {
        const float x = to_float(args.x[row * args.x_stride + first + k]);
#pragma GCC unroll 32
        for (int lane = 0; lane < kPanelRows; ++lane) sum[lane] += weights[k][lane] * x;
      }
      acc[row] = sum;
    }
  }
  return acc;
}

void write_output(const LinearArgs& args, size_t at, float y) {
  if (!args.epilogue.is_f32()) {
    static_cast<Bf16*>(args.out)[at] = to_bf16(y);
  } else {
    float& out = static_cast<float*>(args.out)[at];
    out = args.epilogue.accumulate ? out + y : y;
  }
}

}  // namespace

void write_panels(const HostWeight& weight, uint8_t* destination, Threads& threads) {
  const WeightDesc& desc = weight.desc;
  const int panels = panel_count(desc);
  threads.run(desc.experts * panels, [&](int index) {
    const WeightPart* parts = &weight.parts[index / panels * desc.part_sizes.size()];
    uint8_t* panel = destination + index * panel_bytes(desc);
    std::memset(panel, 0, panel_bytes(desc));
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const auto [part, row] = source_of(desc, index % panels, lane);
      if (part >= 0) write_row(desc, parts[part], row, lane, panel);
    }
  });
}

std::array<float, kPanelRows> panel_global_scales(const PackedWeight& weight, int expert,
                                                  int panel) {
  const size_t parts = weight.desc.part_sizes.size();
  std::array<float, kPanelRows> global_scales;
  int lane = 0;
  int part_end = -panel * kPanelRows;
  for (size_t part = 0; part < parts; ++part) {
    part_end += weight.desc.part_sizes[part];
    const int end = weight.desc.interleaved ? lane + kGatedRows : std::min(part_end, kPanelRows);
    while (lane < end) global_scales[lane++] = weight.global_scales[expert * parts + part];
  }
  while (lane < kPanelRows) global_scales[lane++] = 0;
  return global_scales;
}

std::array<float, kPanelRows> panel_biases(const LinearArgs& args, int expert, int panel) {
  std::array<float, kPanelRows> biases;
  biases.fill(-0.0F);  // Adding this changes no bit, even of a zero.
  const WeightDesc& desc = args.weight->desc;
  for (int lane = 0; args.bias != nullptr && lane < kPanelRows; ++lane) {
    const int row =
        desc.interleaved ? panel * kGatedRows + lane % kGatedRows : panel * kPanelRows + lane;
    if (row >= args.outputs()) continue;
    biases[lane] = args.bias[expert * desc.size_n() + row +
                             (desc.interleaved ? lane / kGatedRows * args.outputs() : 0)];
  }
  return biases;
}

void embed(const EmbedArgs& args, Workspace /*workspace*/, Threads& threads) {
  const PackedWeight& table = *args.table;
  threads.run(args.num_tokens, [&](size_t row) {
    const PanelReader panel(table, args.tokens[row] / kPanelRows);
    float* out = args.residual + row * args.stride;
    for (int k = 0; k < table.desc.size_k; k += kVec8) {
      for (const float value : panel.read(args.tokens[row] % kPanelRows, k)) {
        *out++ = value * table.global_scales[0];
      }
    }
  });
}

void linear_plain(const LinearArgs& args, Workspace /*workspace*/, Threads& threads) {
  const WeightDesc& desc = args.weight->desc;
  const int width = args.epilogue.is_gated() ? kGatedRows : kPanelRows;
  threads.run(panel_count(desc), [&](int panel) {
    const std::vector<PanelAcc> acc = multiply_panel(args, {*args.weight, panel});
    const std::array<float, kPanelRows> global_scales = panel_global_scales(*args.weight, 0, panel);
    const std::array<float, kPanelRows> biases = panel_biases(args, 0, panel);
    for (size_t row = 0; row < acc.size(); ++row) {
      const auto product = [&](int lane) {
        return acc[row][lane] * global_scales[lane] + biases[lane];
      };
      for (int lane = 0; lane < std::min(width, args.outputs() - panel * width); ++lane) {
        const Activation activation = args.epilogue.activation;
        double y = reference::activate(activation, product(lane));
        if (takes_gate(activation))
          y *= reference::activate_up(activation, product(kGatedRows + lane));
        write_output(args, row * args.out_stride + panel * width + lane, static_cast<float>(y));
      }
    }
  });
}

}  // namespace nybble::cpu

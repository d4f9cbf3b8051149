// Reads a linear layer from tensors that come without their checkpoint's configs.
#include <algorithm>
#include <bit>

#include "base/error.h"
#include "checkpoint/formats/reader.h"
#include "python/bindings.h"

namespace nybble::python {
namespace {

// These lie in a layer's module, and do not change its weights.
constexpr std::string_view kBystanders[] = {".input_scale", ".input_global_scale",
                                            ".input_zero_point", ".k_scale", ".v_scale"};

void expect_all_used(const TensorStore& store) {
  for (const std::string_view name : store.unused()) {
    if (std::none_of(std::begin(kBystanders), std::end(kBystanders),
                     [&](std::string_view suffix) { return name.ends_with(suffix); })) {
      fail("tensor {} is not supported here, and the layer would be wrong without it", name);
    }
  }
}

std::pair<WeightFormat, WeightPart> read_part(const LoosePart& part, const std::string& module,
                                              int size_k, int gptq_version) {
  std::vector<Tensor> tensors = part.tensors;
  for (Tensor& tensor : tensors) tensor.name.insert(0, module + ".");
  TensorStore store(std::move(tensors), "the layer's tensors");
  QuantConfig quantization;
  quantization.gptq_v2 = gptq_version == 2;

  const StoredMatrix undeclared(store, quantization, {module, part.size_n, size_k});
  const FormatReader& reader = reader_for(undeclared);
  if (&reader == &kGptqReader && gptq_version == 0) {
    fail(
        "GPTQ's two versions store zero points differently; pass gptq_version=1, or 2 for a "
        "checkpoint_format of gptq_v2");
  }
  // An input scale then narrows the activations, as it does where a config declares that.
  WeightFormat format = reader.describe(undeclared);
  if (format == kNvfp4A16Weights) quantization.per_module[module] = kNvfp4Weights;
  if (format.element == Element::e4m3) quantization.per_module[module] = kFp8Weights;
  const StoredMatrix matrix(store, quantization, {module, part.size_n, size_k});
  format = reader.describe(matrix);

  if (format.group_size != 0 && !std::has_single_bit(static_cast<unsigned>(format.group_size))) {
    fail("{} scales for {} columns leave the size of a group open; the last group must be whole",
         groups_per_row(format, size_k), size_k);
  }
  expect_all_used(store);
  return {format, reader.read(matrix, format)};
}

}  // namespace

HostWeight read_loose_weight(const std::vector<LoosePart>& parts, int size_k, bool gated,
                             int gptq_version) try {
  HostWeight weight{{.size_k = size_k, .interleaved = gated}};
  for (const LoosePart& part : parts) {
    const size_t index = weight.parts.size();
    const std::string module = parts.size() == 1 ? "layer" : format_text("part{}", index);
    auto [format, stored] = read_part(part, module, size_k, gptq_version);
    if (index > 0 && format != weight.desc.format) {
      fail("part 0 is {} and part {} is {}; fused parts need one format",
           format_name(weight.desc.format), index, format_name(format));
    }
    weight.desc.format = format;
    weight.desc.part_sizes.push_back(part.size_n);
    weight.parts.push_back(std::move(stored));
  }
  return weight;
} catch (const Error& error) {
  // The readers take a matrix's size to come from a config.
  constexpr std::string_view kSource = "config.json";
  std::string message = error.what();
  if (const size_t at = message.find(kSource); at != std::string::npos) {
    message.replace(at, kSource.size(), "the layer's size");
  }
  throw Error(message);
}

}  // namespace nybble::python

// The parts of nybble._core, one file each. An Error that leaves one becomes a ValueError.
#pragma once

#include <nanobind/nanobind.h>

#include "base/json.h"
#include "base/weight.h"
#include "checkpoint/safetensors.h"
#include "frontend/image_source.h"

namespace nybble::python {

namespace nb = nanobind;

// Leaves out kImagesKey. Throws TypeError for a value that JSON has no kind for.
Json fields_of(const nb::dict& fields);

// Under it, a request has an iterator of what python/nybble/_images.py calls a Source.
inline constexpr const char* kImagesKey = "images";
ImageSources images_of(const nb::dict& fields);

// One matrix's tensors, named by what follows its module's name in a checkpoint.
struct LoosePart {
  int size_n;
  std::vector<Tensor> tensors;
};

// Through the checkpoint readers. The result points into the tensors. `gptq_version` is 0 if
// unknown.
HostWeight read_loose_weight(const std::vector<LoosePart>& parts, int size_k, bool gated,
                             int gptq_version);

void bind_processor(nb::module_& module);
void bind_model(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace nybble::python

// An AMD card in software.
#pragma once

#include <memory>
#include <string_view>

#include "kernels/gpu/model_backend.h"

namespace nybble::gpu::cdna {

enum class Fp8Codes { none, fnuz, ocp };

// Where the targets differ.
struct Arithmetic {
  bool flushes_products = false;  // subnormal BF16 operands and sums are zero, as on gfx90a
  Fp8Codes fp8 = Fp8Codes::none;
};
inline Arithmetic arithmetic;

// `card` is mi250 or mi300x. Sets `arithmetic` to that card's.
std::unique_ptr<Backend> open_model(std::string_view card);
std::unique_ptr<Backend> open_model(std::string_view card, ModelBackend::Launchers* launchers);

}  // namespace nybble::gpu::cdna

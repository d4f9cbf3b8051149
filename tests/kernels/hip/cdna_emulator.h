// An AMD GPU in software.
#pragma once

#include <memory>
#include <string_view>

#include "kernels/gpu/emulator_backend.h"
#include "kernels/hip/cdna/kernels.h"

namespace nybble::gpu::cdna {

enum class Fp8Codes { none, fnuz, ocp };

// Where the targets differ.
struct Arithmetic {
  bool flushes_subnormals = false;  // subnormal BF16 operands and sums are zero, as on gfx90a
  Fp8Codes fp8 = Fp8Codes::none;
};
inline Arithmetic arithmetic;

// `gpu_name` is mi250 or mi300x. Sets `arithmetic` to that GPU's.
std::unique_ptr<Backend> open_emulator(std::string_view gpu_name,
                                       EmulatorBackend::Launchers* launchers = hip_launchers);

}  // namespace nybble::gpu::cdna

// The launchers of the portable kernels.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "backends/gpu/platform.h"

namespace nybble::gpu {

void embed(const Queue& queue, const EmbedArgs& args, Workspace workspace);
void norm(const Queue& queue, const NormArgs& args, Workspace workspace);
void swiglu(const Queue& queue, const SwigluArgs& args, Workspace workspace);
void linear_plain(const Queue& queue, const LinearArgs& args, Workspace workspace);
void rope_cache(const Queue& queue, const RopeCacheArgs& args, Workspace workspace);
void attention_plain(const Queue& queue, const AttentionArgs& args, Workspace workspace);
void gated_delta_recurrent(const Queue& queue, const GatedDeltaArgs& args, Workspace workspace);
void sample(const Queue& queue, const SampleArgs& args, Workspace workspace);

// `queue` must outlive the launcher.
template <class Args>
NamedLauncher bind(std::string_view name, const Queue& queue,
                   void (*function)(const Queue&, const Args&, Workspace)) {
  return {name, [&queue, function](const OpArgs& args, Workspace workspace) {
            function(queue, std::get<Args>(args), workspace);
          }};
}

inline std::vector<NamedLauncher> portable_launchers(const Queue& queue) {
  return {bind("embed", queue, embed),
          bind("norm", queue, norm),
          bind("swiglu", queue, swiglu),
          bind("linear_plain", queue, linear_plain),
          bind("rope_cache", queue, rope_cache),
          bind("attention_plain", queue, attention_plain),
          bind("gated_delta_recurrent", queue, gated_delta_recurrent),
          bind("sample", queue, sample)};
}

// out [tokens, outputs] = x [tokens, depth] * weight [outputs, depth]^T, with no padding.
struct Fp8ProductArgs {
  int tokens;
  int outputs;  // a multiple of 16
  int depth;    // a multiple of 64
  const uint8_t* x;
  const uint8_t* weight;
  Bf16* out;
};
using Fp8Product = std::function<void(const Fp8ProductArgs&, Workspace)>;

// An NVFP4 layer through a library's FP8 product.
void linear_requantized(const Queue& queue, const LinearArgs& args, Workspace workspace,
                        const Fp8Product& multiply);

// Steps of other launchers.

// swiglu, where `up` has a stride of its own.
void swiglu_strided(const Queue& queue, const SwigluArgs& args, int up_stride);

// Writes rows [first, first + count) of one part, row-major and without their multiplier: as E4M3
// if `keep_fp8`, else as decoded BF16. The weight's width is a multiple of 16.
void unpack_rows(const Queue& queue, const PackedWeight& weight, int part, int first, int count,
                 bool keep_fp8, void* out);

// out = E4M3(x / input_scale), row-major. The weight's width is a multiple of 16.
void quantize_input(const Queue& queue, const LinearArgs& args, uint8_t* out);

}  // namespace nybble::gpu

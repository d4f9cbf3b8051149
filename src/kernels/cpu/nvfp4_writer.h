// rope_cache's work for an NVFP4 cache, a head at a time.
#pragma once

#include "ops/attention/attention.h"

namespace nybble::cpu {

// Of a query or a key that has been rotated.
void balance_and_mix(const RopeCacheArgs& args, int kv_head, bool is_key, float* head);

// Writes a head from the cache's element `at` on. A key comes with the first of its finished
// queries, and a value with null.
void write_nvfp4(const AttentionShape& shape, const float* head, const Bf16* queries, void* cache,
                 size_t at);

}  // namespace nybble::cpu

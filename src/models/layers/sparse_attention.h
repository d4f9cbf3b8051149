// Attention over the groups of tokens that an indexer chooses.
#pragma once

#include "models/layers/layers.h"

namespace nybble {

struct SparseAttentionSpec {
  AttentionSpec attention;  // with a qk_norm, whose kind the indexer shares, as it does the RoPE
  IndexShape index;
};

// Its two halves, as cache_qkv and attend are those of attention.
struct IndexedQkv {
  CachedQkv cached;
  Value index_qk;
  CacheId index_cache;
  IndexShape index;
};
IndexedQkv cache_and_index(Graph& g, const Module& module, Value x,
                           const SparseAttentionSpec& spec);
Value attend_sparsely(Graph& g, const Module& module, const IndexedQkv& indexed);

}  // namespace nybble

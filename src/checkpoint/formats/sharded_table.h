#pragma once

#include "base/host_table.h"
#include "checkpoint/matrix.h"
#include "checkpoint/tensor_store.h"

namespace nybble {

// Checks the headers, and joins the shards in the order of their numbers.
HostTable map_shards(TensorStore& store, const ShardedTable& wanted);

}  // namespace nybble

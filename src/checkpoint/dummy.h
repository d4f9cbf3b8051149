// A checkpoint of random weights, in the formats that its configs declare.
#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config_files.h"

namespace nybble {

std::unique_ptr<Checkpoint> make_dummy_checkpoint(ConfigFiles files, bool quantize_nvfp4);

}  // namespace nybble

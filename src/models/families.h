// The registry's table, and all that a family's file needs. docs/dev/adding-a-model.md is a guide.
#pragma once

#include <string_view>

#include "models/config.h"
#include "models/layers/layers.h"
#include "models/model.h"

namespace nybble {

using RecordFamily = Model(const Config& config, Graph& g);

RecordFamily record_idefics3, record_llama, record_mistral, record_qwen2, record_qwen3,
    record_qwen3_moe, record_qwen3_5, record_qwen3_5_moe;

struct RegistryRow {
  std::string_view model_type;
  std::string_view architecture;
  RecordFamily* record;
};

inline constexpr RegistryRow kRegistry[] = {
    {"idefics3", "Idefics3ForConditionalGeneration", record_idefics3},
    {"llama", "LlamaForCausalLM", record_llama},
    {"mistral", "MistralForCausalLM", record_mistral},
    {"qwen2", "Qwen2ForCausalLM", record_qwen2},
    {"qwen3", "Qwen3ForCausalLM", record_qwen3},
    {"qwen3_moe", "Qwen3MoeForCausalLM", record_qwen3_moe},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", record_qwen3_5},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", record_qwen3_5},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", record_qwen3_5_moe},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", record_qwen3_5_moe},
};

}  // namespace nybble

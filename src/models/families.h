// The registry's table, and all that a family's file needs. docs/dev/adding-a-model.md is a guide.
#pragma once

#include <string_view>

#include "models/config.h"
#include "models/layers/layers.h"
#include "models/model.h"

namespace nybble {

using RecordFamily = Model(const Config& config, Graph& g);

RecordFamily record_gemma4, record_gemma4_unified, record_gpt_oss, record_idefics3,
    record_inkling2_loop, record_llama, record_mistral, record_muse_glimmer, record_nemotron_h,
    record_qwen2, record_qwen3, record_qwen3_moe, record_qwen3_5, record_qwen3_5_moe, record_qwen4;

struct RegistryRow {
  std::string_view model_type;
  std::string_view architecture;
  RecordFamily* record;
};

inline constexpr RegistryRow kRegistry[] = {
    {"gemma4", "Gemma4ForConditionalGeneration", record_gemma4},
    {"gemma4_text", "Gemma4ForCausalLM", record_gemma4},
    {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration", record_gemma4_unified},
    {"gemma4_unified_text", "Gemma4UnifiedForCausalLM", record_gemma4_unified},
    {"gpt_oss", "GptOssForCausalLM", record_gpt_oss},
    {"idefics3", "Idefics3ForConditionalGeneration", record_idefics3},
    {"inkling2_loop", "Inkling2LoopForConditionalGeneration", record_inkling2_loop},
    {"llama", "LlamaForCausalLM", record_llama},
    {"mistral", "MistralForCausalLM", record_mistral},
    {"muse_glimmer", "MuseGlimmerForConditionalGeneration", record_muse_glimmer},
    {"nemotron_h", "NemotronHForCausalLM", record_nemotron_h},
    {"qwen2", "Qwen2ForCausalLM", record_qwen2},
    {"qwen3", "Qwen3ForCausalLM", record_qwen3},
    {"qwen3_moe", "Qwen3MoeForCausalLM", record_qwen3_moe},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", record_qwen3_5},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", record_qwen3_5},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", record_qwen3_5_moe},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", record_qwen3_5_moe},
    {"qwen4_exp", "Qwen4ExpForConditionalGeneration", record_qwen4},
    {"qwen4_exp_text", "Qwen4ExpForCausalLM", record_qwen4},
    {"qwen4_moe", "Qwen4MoeForConditionalGeneration", record_qwen4},
    {"qwen4_moe_text", "Qwen4MoeForCausalLM", record_qwen4},
};

}  // namespace nybble

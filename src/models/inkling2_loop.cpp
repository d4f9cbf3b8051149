// Inkling 2 with a loop, as text: its middle layers run several times, each time with caches of
// their own and with messages from the pass before. Layers read a mix of earlier blocks, attention
// has a relative bias, and every branch ends in a short convolution.
#include <algorithm>
#include <set>

#include "base/error.h"
#include "models/families.h"
#include "models/layers/depth_stream.h"
#include "models/layers/relative_attention.h"

namespace nybble {
namespace {

struct LoopSpec {
  int start;
  int end;
  int passes;
  int gate_rank;
};

struct InklingSpecs {
  int hidden;
  NormSpec norm;
  int block_layers;
  LoopSpec loop;
  std::set<int64_t> local_layers;
  RelativeAttentionSpec local;
  RelativeAttentionSpec global;
  ExpertsSpec experts;
};

float positive_or(const Json& value, double fallback) {
  return static_cast<float>(value.number_or(fallback, 1e-6, 1e9));
}

int multiple_of_8(const Json& value, int fallback, int highest) {
  const int size = value.integer_or(fallback, 8, highest);
  if (size % 8 != 0) value.refuse("but only multiples of 8 are supported");
  return size;
}

LoopSpec read_loop(const Config& config, int block_layers) {
  constexpr int kMaxPasses = 16;
  const Json loop = config["loop_config"];
  const auto key = [&](const char* nested, const char* flat) {
    const Json outside = config[flat];
    return loop[nested].otherwise(outside);
  };
  if (loop["is_varloop"].boolean_or(false))
    loop["is_varloop"].refuse("but only a fixed number of passes is supported");
  const LoopSpec spec{key("core_start", "loop_layer_index_start").integer_or(6, 1, kMaxLayers),
                      key("core_end", "loop_layer_index_end").integer_or(18, 1, kMaxLayers),
                      key("num_passes", "loop_num_passes").integer_or(3, 1, kMaxPasses),
                      multiple_of_8(key("gate_rank", "loop_gate_rank"), 64, kMaxWidth)};
  if (spec.start >= spec.end || spec.end > config.layer_count() || spec.start % block_layers != 0 ||
      spec.end % block_layers != 0) {
    fail(
        "config.json: loop_config runs from layer {} to {}, but a loop must be whole blocks of {} "
        "within the {} layers; correct core_start and core_end",
        spec.start, spec.end, block_layers, config.layer_count());
  }
  return spec;
}

// transformers reads only layer_types, and vLLM only local_layer_ids.
std::set<int64_t> read_local_layers(const Config& config) {
  const auto types = config.layer_types({"hybrid", "hybrid_sliding"});
  std::set<int64_t> by_type;
  for (int index = 0; index < config.layer_count(); ++index) {
    if (types.empty() ? (index + 1) % 6 != 0 : types[index] != "hybrid") by_type.insert(index);
  }
  const Json ids = config["local_layer_ids"];
  if (!ids.present()) return by_type;
  std::set<int64_t> listed;
  for (const Json& id : ids.items()) listed.insert(id.integer(0, config.layer_count() - 1));
  if (!types.empty() && listed != by_type) ids.refuse("but layer_types has other local layers");
  return listed;
}

// The keys of local layers' heads start with "swa_".
RelativeAttentionSpec read_relative_attention(const Config& config, const std::string& prefix,
                                              float epsilon) {
  const Json kv_heads = config[prefix + "num_key_value_heads"];
  const ConvolvedHeads heads{config[prefix + "num_attention_heads"].integer_or(24, 1, kMaxHeads),
                             kv_heads.integer_or(8, 1, kMaxHeads),
                             multiple_of_8(config[prefix + "head_dim"], 128, kMaxConvolvedHeadDim)};
  if (heads.query_heads % heads.kv_heads != 0)
    kv_heads.refuse(format_text("which does not divide the {} query heads", heads.query_heads));
  return {.heads = heads,
          .numbers = {.head_limit = positive_or(config["qk_l2_clip_threshold"], 22.627416997969522),
                      .state_limit = positive_or(config["rel_l2_clip_threshold"], 8),
                      .growth_start = 1,
                      .epsilon = epsilon}};
}

void expect_published_features(const Config& config) {
  config.expect("d_rel", kRelativeRank);
  config.expect("sconv_kernel_size", kShortTaps);
  config.expect("conv_kernel_size", kShortTaps);
  config.expect("n_shared_experts", 0);
  config.expect("scoring_func", "sigmoid");
  config.expect("hidden_act", "silu");
  for (const auto& [key, cap] :
       {std::pair{"mlp_gate_softcap", kGateCap}, {"mlp_up_softcap", kUpCap}}) {
    if (positive_or(config[key], cap) != cap)
      config[key].refuse(format_text("but only {} is supported", cap));
  }
  for (const auto& [key, supported] : {std::pair{"q_bias", false},
                                       {"o_bias", false},
                                       {"use_value_norm_no_gamma", true},
                                       {"attn_res_normalize_values", true},
                                       {"use_gate_bias", true}}) {
    if (config[key].boolean_or(supported) != supported)
      config[key].refuse(format_text("but only {} is supported", supported));
  }
}

InklingSpecs read_inkling_specs(const Config& config) {
  constexpr int kMaxExtent = 1 << 16;
  expect_published_features(config);
  InklingSpecs specs{.hidden = multiple_of_8(config["hidden_size"], 2304, kMaxDepthWidth),
                     .norm = read_norm(config)};
  const Json block_layers = config["n_layers_per_attn_res_block"];
  specs.block_layers = block_layers.integer_or(6, 1, kMaxLayers);
  if (ceil_div(config.layer_count(), specs.block_layers) >= kMaxDepthSources) {
    config["num_hidden_layers"].refuse(format_text("but at most {} blocks of {} are supported",
                                                   kMaxDepthSources - 1, specs.block_layers));
  }
  specs.loop = read_loop(config, specs.block_layers);
  specs.local_layers = read_local_layers(config);

  specs.local = read_relative_attention(config, "swa_", specs.norm.epsilon);
  specs.local.window = specs.local.extent =
      config["sliding_window_size"].integer_or(1024, 1, kMaxExtent);
  specs.global = read_relative_attention(config, "", specs.norm.epsilon);
  specs.global.heads.dynamic = true;
  specs.global.extent = config["rel_extent"].integer_or(1024, 1, kMaxExtent);
  specs.global.numbers.growth_start = positive_or(config["log_scaling_n_floor"], 8192);
  specs.global.numbers.growth_rate =
      static_cast<float>(config["log_scaling_alpha"].number_or(0.1, 0, 100));

  const int experts = config.size("n_routed_experts", kMaxExperts);
  const Json width = config["moe_intermediate_size"];
  specs.experts = {
      .route = {.routed = experts,
                .top_k = config.size("num_experts_per_tok", std::min(kMaxTopK, experts)),
                .sigmoid = true},
      .mlp = {multiple_of_8(config["intermediate_size"].otherwise(width), 1152, kMaxWidth),
              Activation::capped_swiglu},
      .stacks = {StackLayout::scaled, "w13_weight", "w2_weight"},
      .scale = positive_or(config["route_scale"], 8)};
  return specs;
}

class InklingLayers {
 public:
  InklingLayers(Graph& g, const InklingSpecs& specs, Value embedded)
      : g_(g),
        specs_(specs),
        model_(text_model(g)),
        embedded_(embedded),
        stream_(g, embedded, specs.norm, specs.loop.gate_rank) {}

  void record(int layers) {
    const LoopSpec& loop = specs_.loop;
    record_layers(0, loop.start);
    const size_t before_loop = stream_.closed_blocks();
    for (int pass = 0; pass < loop.passes; ++pass) {
      if (pass > 0) stream_.rewind(before_loop);
      record_layers(loop.start, loop.end);
    }
    stream_.drop_messages();
    record_layers(loop.end, layers);
  }

  Value read_for_head() {
    const DepthInput input{model_ / "norm", {(model_ / "attn_res.output_query").full()}};
    return stream_.read(model_ / "norm", {&input, 1}).front();
  }

 private:
  // Such a tensor has two rows for each layer of the loop.
  DepthQuery message_query(const char* tensor, int index, int second) const {
    const LoopSpec& loop = specs_.loop;
    return {(model_ / tensor).full(), 2 * (loop.end - loop.start),
            2 * (index - loop.start) + second};
  }

  // For queries, keys and values.
  std::vector<Value> attention_inputs(int index, bool is_local) {
    const Module layer = model_.layer(index);
    const auto input = [&](int row, const char* norm, const char* gate, DepthQuery of_message) {
      const Module queries = model_ / "attn_res.attn_queries" / std::to_string(index - 1);
      return DepthInput{layer / (is_local ? "attn_norm" : norm),
                        is_local ? DepthQuery{queries.full()} : DepthQuery{queries.full(), 3, row},
                        layer / "controllers" / gate, std::move(of_message)};
    };
    std::vector<DepthInput> inputs{
        input(0, "q_input_norm", "attn", message_query(kQueries, index, 0)),
        input(1, "k_input_norm", "k", message_query(kKvQueries, index, 0)),
        input(2, "v_input_norm", "v", message_query(kKvQueries, index, 1))};
    if (is_local && !stream_.has_messages()) inputs.resize(1);
    std::vector<Value> normed;
    if (index > 0) normed = stream_.read(layer / "attn", inputs);
    for (size_t i = normed.size(); i < inputs.size(); ++i)
      normed.push_back(rms_norm(g_, inputs[i].norm, embedded_, specs_.norm));
    normed.resize(3, Value(normed.front()));
    return normed;
  }

  Value experts(int index) {
    const Module layer = model_.layer(index);
    const Module mlp = layer / "mlp";
    const DepthInput input{layer / "mlp_norm",
                           {(model_ / "attn_res.mlp_queries" / std::to_string(index)).full()},
                           layer / "controllers.mlp",
                           message_query(kQueries, index, 1)};
    const Value zeros = g_.add_value(Scalar::f32, specs_.hidden);
    const Value x = stream_.read(mlp, {&input, 1}, zeros).front();
    ExpertsSpec spec = specs_.experts;
    spec.choice_bias = {
        (mlp / "gate.bias").full(), {spec.route.routed}, [](float draw) { return 0.01F * draw; }};
    const Value scores = linear(g_, mlp, x,
                                {.parts = {{"gate", spec.route.routed}},
                                 .dtype = OutputType::f32,
                                 .role = Role::router,
                                 .bias_is_read_elsewhere = true});
    return g_.add(zeros, routed_experts(g_, mlp / "experts", x, scores, spec));
  }

  void record_layers(int first, int end) {
    for (int index = first; index < end; ++index) {
      const Module layer = model_.layer(index);
      const bool is_local = specs_.local_layers.contains(index);
      const std::vector<Value> x = attention_inputs(index, is_local);
      const Value attended = relative_attention(g_, layer / "attn", x[0], x[1], x[2],
                                                is_local ? specs_.local : specs_.global);
      if (index % specs_.block_layers == 0) stream_.close_block();
      stream_.add_convolved(layer / "attn_sconv", attended);
      stream_.add_convolved(layer / "mlp_sconv", experts(index));
    }
  }

  static constexpr const char* kQueries = "middle_cycle_cross_pass_queries";
  static constexpr const char* kKvQueries = "middle_cycle_cross_pass_kv_queries";

  Graph& g_;
  const InklingSpecs& specs_;
  Module model_;
  Value embedded_;
  DepthStream stream_;
};

}  // namespace

Model record_inkling2_loop(const Config& config, Graph& g) {
  const InklingSpecs specs = read_inkling_specs(config);
  config.ignore({"vision_config", "mtp_config"});  // Neither part is loaded.
  EmbeddingSpec embedding = read_embedding(config);
  embedding.table = "embed";
  const int vocab = config["unpadded_vocab_size"].integer_or(std::min(200058, embedding.vocab), 1,
                                                             embedding.vocab);
  const Json positions = config["max_position_embeddings"];
  const int max_positions =
      config["model_max_length"].otherwise(positions).integer_or(1 << 20, 1, kMaxPositions);

  const Module model = text_model(g);
  InklingLayers layers(g, specs,
                       wide_norm(g, model / "embed_norm", embed(g, model, embedding), specs.norm));
  layers.record(config.layer_count());
  g.begin(Stage::head);
  const Matrix head{.module = (model / "unembed").full(),
                    .size_n = embedding.vocab,
                    .size_k = embedding.hidden,
                    .role = Role::head,
                    .leading_n = vocab};
  scaled(g, "logit_cap", logits(g, "lm_head", layers.read_for_head(), head), 1,
         positive_or(config["final_logit_softcapping"], 30));
  return {{.vocab = vocab, .max_positions = max_positions}, embedding};
}

}  // namespace nybble

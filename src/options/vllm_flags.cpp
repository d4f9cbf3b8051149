// The flags of `vllm serve` that set nothing here.
#include <algorithm>
#include <string_view>
#include <utility>

#include "base/log.h"
#include "options/engine_flags.h"

namespace nybble {
namespace {

// Flags that share a reason. A flag is written as its names, then "?" if it is a switch, "{}" if it
// takes a JSON object or "..." if it takes a list. A refused flag may end in "=A|B": the values
// that ask for nothing, and so pass.
struct Group {
  const char* reason;
  const char* flags;
};

constexpr Group kIgnoredForEngine[] = {
    {"the checkpoint gives its own format; --quantize nvfp4 quantizes a 16-bit one",
     "--allow-deprecated-quantization?"},
    {"the fastest kernels are chosen for the device; nybble explain lists them",
     "--attention-backend -ac,--attention-config{} --linear-backend --moe-backend --mamba-backend "
     "--gdn-prefill-backend --kda-prefill-backend --kda-decode-backend --mamba-ssu-algorithm "
     "--kernel-config{} --ir-op-priority{} --enable-flashinfer-autotune? --disable-cascade-attn? "
     "--model-impl --performance-mode --use-fp64-gumbel? --mamba-prefill-backend "
     "--monokernel? --sparse-indexer-topk-backend"},
    {"nothing is compiled at run time, and the plan picks the graphs",
     "-cc,--compilation-config{} -O,--optimization-level --cudagraph-capture-sizes... "
     "--cuda-graph-sizes... --max-cudagraph-capture-size --max-seq-len-to-capture "
     "--jit-monitor-mode --jit-monitor-verbose?"},
    {"a prompt that exceeds a step is always split", "--enable-chunked-prefill?"},
    {"it tunes vLLM's scheduler",
     "--async-scheduling? --long-prefill-token-threshold --long-prefill-token-threshold-adaptive? "
     "--max-num-partial-prefills --max-long-partial-prefills --max-num-scheduled-tokens "
     "--num-scheduler-steps --scheduler-reserve-full-isl? --prefill-schedule-interval --watermark "
     "--stream-interval --swap-space --preemption-mode --async-scheduling-depth "
     "--max-num-active-seqs --enable-prefill-hold? --prefill-hold-ttft-weight "
     "--prefill-hold-max-wait --cache-aware-admission-window --cache-aware-admission-threshold "
     "--max-num-inflight-kv-loads --max-async-kv-loads-per-step"},
    {"the kernels and the memory plan lay out the caches",
     "--block-size --mamba-block-size --mamba-cache-mode --prefix-caching-hash-algo "
     "--prefix-match-unit --prefix-cache-retention-interval --disable-hybrid-kv-cache-manager? "
     "--enable-mamba-shared-prefix-checkpoint? --kv-sharing-fast-prefill? --use-replayssm? "
     "--replayssm-buffer-len --enable-cumem-allocator? --disable-sliding-window? "
     "--enable-extensible-kv-cache? --swa-bounded-replay?"},
    {"the recurrent state is kept in FP32, and never rounded",
     "--enable-mamba-cache-stochastic-rounding? --mamba-cache-philox-rounds"},
    {"the cache's scales are the checkpoint's, or else derived from the weights",
     "--calculate-kv-scales?"},
    {"it tunes how vLLM loads a model",
     "--safetensors-load-strategy --safetensors-prefetch-num-threads "
     "--safetensors-prefetch-block-size --model-loader-extra-config{} --ignore-patterns... "
     "--use-tqdm-on-load? --max-parallel-loading-workers --pt-load-map-location "
     "--release-weight-page-cache? --shuffle-safetensors-files?"},
    {"a checkpoint's code never runs", "--trust-remote-code? --code-revision"},
    {"it tunes vLLM's handling of images",
     "--skip-mm-profiling? --mm-processor-cache-type --mm-shm-cache-max-object-size-mb "
     "--mm-encoder-tp-mode --mm-encoder-attn-backend --disable-chunked-mm-input? "
     "--mm-hasher-algorithm --mm-shm-cache-buffer-name --mm-encoder-attn-dtype "
     "--mm-encoder-fp8-scale-path --mm-encoder-fp8-scale-save-path "
     "--mm-encoder-fp8-scale-save-margin --mm-encoder-fp8-scale-save-every-wrap? --mm-tensor-ipc "
     "--mm-processor-device --mm-ipc-gpu-memory-gb --mm-device-do-normalize? --encoder-cache-size "
     "--ec-manager-config{}"},
    {"an image always keeps its place in the text", "--interleave-mm-strings?"},
    {"video is not read, and transparent images lie on white",
     "--media-io-kwargs{} --video-pruning-rate --video-pruning-method"},
    {"a model's ranks are threads of one process, and share every layer",
     "--distributed-executor-backend --disable-custom-all-reduce? -ep,--enable-expert-parallel? "
     "--all2all-backend --enable-eplb? --eplb-config{} --enable-dbo? --master-addr --master-port "
     "--numa-bind? --numa-bind-nodes... --numa-bind-cpus... "
     "--cpu-distributed-timeout-seconds --dcp-comm-backend --dcp-q-replicate? "
     "--dcp-kv-cache-interleave-size --cp-kv-cache-interleave-size "
     "--data-parallel-coordinator-startup-timeout-seconds -dpb,--data-parallel-backend "
     "--enable-hc-sp? --enable-batch-sharded-sampling? --enable-ep-weight-filter? "
     "--all2all-timeout-seconds --enable-shm-tensor-arena? --ubatch-size --elastic-ep-max-dp-size "
     "--dbo-decode-token-threshold --dbo-prefill-token-threshold --dbo-schedule --dp-sync-interval "
     "--disable-nccl-for-dp-synchronization? --expert-placement-strategy "
     "--pp-microbatch-min-tokens --fault-tolerance-config{}"},
    {"it tunes how vLLM offloads and sleeps",
     "--sleep-mode-backend --sleep-mode-offload-cudagraph? --sleep-preserve-parameter-names... "
     "--enable-nccl-comm-suspend? --cpu-offload-params... --offload-num-in-group "
     "--offload-prefetch-step --offload-params..."},
    {"it tunes LoRA, which is off",
     "--max-expert-lora-rank --lora-split-k-reduction --enable-lora-embedding-modules? "
     "--specialize-active-lora? --enable-mixed-moe-lora-format? --enable-moe-shared-loras? "
     "--max-lora-cls-labels"},
    {"it configures vLLM's own log and statistics",
     "--disable-log-stats? --aggregate-engine-logging? --logging-config{} --log-config-file "
     "--enable-logging-iteration-details? --show-hidden-metrics-for-version --kv-cache-metrics? "
     "--cudagraph-metrics? --enable-mfu-metrics? --fail-on-environ-validation? "
     "--kv-cache-metrics-sample --watchdog-config{} --enable-layerwise-nvtx-tracing? "
     "--ray-workers-use-nsight?"},
};

constexpr Group kRefusedForEngine[] = {
    {"use --tensor-parallel-size on one machine, or several servers behind a router",
     "-pp,--pipeline-parallel-size=1 -dp,--data-parallel-size=1 "
     "-dpl,--data-parallel-size-local=1 -dpn,--data-parallel-rank=0 -dpa,--data-parallel-address "
     "-dpr,--data-parallel-start-rank=0 -dpp,--data-parallel-rpc-port -n,--nnodes=1 "
     "-r,--node-rank=0 "
     "-dph,--data-parallel-hybrid-lb? -dpe,--data-parallel-external-lb? "
     "-dpm,--data-parallel-multi-port-external-lb? --enable-elastic-ep? --enable-fault-tolerance? "
     "-dcp,--decode-context-parallel-size=1 -pcp,--prefill-context-parallel-size=1"},
    {"name the devices with --device cuda:N,M or hip:N,M", "--device-ids"},
    {"merge the LoRA adapter into the checkpoint, and serve that",
     "--enable-lora? --lora-modules... --max-loras --max-lora-rank --max-cpu-loras --lora-dtype "
     "--fully-sharded-loras? --lora-target-modules... "
     "--enable-tower-connector-lora? --default-mm-loras{}"},
    {"only experts leave the device; leave it out, and see what fits with nybble explain",
     "--offload-backend=auto --offload-group-size=0"},
    {"the cache is not shared with other processes; leave it out, and route by prompt",
     "--kv-transfer-config{} --kv-events-config{} --ec-transfer-config{} --ec-events-config{}"},
    {"weights come from the checkpoint, once, at the start; leave it out",
     "--model-share-config{} --weight-transfer-config{} --checkpoint-prepare-on-startup?"},
    {"have requests send a logit_bias of -100", "--masked-token-ids..."},
    {"give the cache's size with --kv-cache-memory-bytes", "--num-gpu-blocks-override"},
    {"every layer's cache has one type; see --kv-cache-dtype", "--kv-cache-dtype-skip-layers..."},
    {"make the change with --hf-overrides, or in a copy of the checkpoint's config.json",
     "--hf-config-path --rope-scaling{} --rope-theta --quantization-config{}"},
    {"use a checkpoint with config.json and tokenizer.json",
     "--config-format=auto|hf --tokenizer-mode=auto|hf|slow --skip-tokenizer-init?"},
    {"only generation from tokens is served; leave it out",
     "--runner=auto|generate --task=auto|generate --convert=auto|none --pooler-config{} "
     "--enable-prompt-embeds? --enable-mm-embeds? --enable-return-routed-experts? "
     "--watermark-config{} --mm-encoder-only? -dc,--diffusion-config{} --engram-config{} "
     "--aux-output-config{} --return-sampling-mask? --enable-trace-replay?"},
    {"log-probabilities are the model's own; leave it out", "--logprobs-mode=raw_logprobs"},
    {"requests start in order of arrival; leave it out", "--scheduling-policy=fcfs"},
    {"Python plug-ins cannot run; leave it out",
     "--logits-processors... --worker-cls=auto --worker-extension-cls --scheduler-cls "
     "--io-processor-plugin --additional-config{}={} --model-class-overrides{}={}"},
    {"there is no tracing; leave it out, and read /metrics",
     "--otlp-traces-endpoint --collect-detailed-traces... --profiler-config{} "
     "--per-request-spec-decode-metrics=none"},
    {"histograms have vLLM's default bounds; leave it out", "--custom-histogram-buckets{}={}"},
};

constexpr Group kIgnoredForServer[] = {
    {"tool calls are always allowed", "--enable-auto-tool-choice?"},
    {"the reasoning parser decides", "--enable-reasoning?"},
    {"cached tokens are always reported", "--enable-prompt-tokens-details?"},
    {"the route is always there",
     "--enable-tokenizer-info-endpoint? --enable-server-load-tracking?"},
    {"structured output always runs on xgrammar", "--guided-decoding-backend"},
    {"a request may always resize its images, within the plan", "--trust-request-mm-kwargs?"},
    {"images come as files, and not as tensors", "--mm-tensor-refs-config{}"},
    {"it concerns a route that is not served",
     "--cohere-is-reasoning-model? --cohere-format --enable-flash-late-interaction?"},
    {"answers are not logged", "--enable-log-outputs? --enable-log-deltas?"},
    {"there is one log, which --log-level sets", "--uvicorn-log-level --log-error-stack?"},
    {"it tunes vLLM's Python server",
     "-asc,--api-server-count --renderer-num-workers --disable-frontend-multiprocessing? "
     "--disable-fastapi-docs? --enable-offline-docs? --h11-max-incomplete-event-size "
     "--h11-max-header-count "
     "--endpoint-plugin-stop-timeout --data-parallel-supervisor-port "
     "--dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s "
     "--dp-supervisor-probe-failure-threshold"},
};

constexpr Group kRefusedForServer[] = {
    {"there is no TLS; put a proxy that has it in front of the server",
     "--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs=0 --ssl-ciphers "
     "--enable-ssl-refresh?"},
    {"the server speaks HTTP over TCP; use --host and --port",
     "--uds --grpc? --grpc-port --headless? --headless-client-handshake-address"},
    {"there is no separate prefill or rendering; leave it out",
     "--tokens-only? --enable-scale-out? --enable-prompt-token-ids?"},
    {"the size of a request's body is the only limit; leave it out", "--max-tokenize-tokens"},
    {"structured output may hold whitespace; leave it out",
     "--guided-decoding-disable-any-whitespace?"},
    {"have the proxy strip the prefix, and leave it out", "--root-path=|/"},
    {"Python plug-ins cannot run; leave it out",
     "--middleware --tool-parser-plugin --reasoning-parser-plugin --tool-server"},
    {"a request's template never runs; give one with --chat-template",
     "--trust-request-chat-template?"},
    {"have requests send stream_options.include_usage", "--enable-force-include-usage?"},
    {"have requests send return_tokens_as_token_ids", "--return-tokens-as-token-ids?"},
    {"have such requests send no tools", "--exclude-tools-when-tool-choice-none?"},
    {"replies have one form; leave it out",
     "--response-role=assistant --enable-request-id-headers? --enable-per-request-metrics? "
     "--fingerprint-mode=full|none --fingerprint-value"},
};

Flag declare(std::string_view written) {
  using Takes = Flag::Takes;
  const std::string names(written.substr(0, written.find_first_of("?{.=")));
  const std::string_view mark = written.substr(names.size());
  if (mark.starts_with('?')) return boolean_flag(names, "", nullptr);
  const Takes takes = mark.starts_with('{')   ? Takes::object
                      : mark.starts_with('.') ? Takes::list
                                              : Takes::value;
  return {.names = names, .takes = takes};
}

Flag ignored(std::string_view written, const char* reason) {
  Flag flag = declare(written);
  // A list's values come one by one, and get one line.
  flag.set = [name = flag.main_name(), reason, is_switch = flag.takes == Flag::Takes::nothing,
              logged = false](const std::string& value) mutable {
    if (std::exchange(logged, true)) return;
    log_info("--{}{} changes nothing: {}", is_switch && value == "false" ? "no-" : "",
             name.substr(2), reason);
  };
  return flag;
}

Flag refused(std::string_view written, const char* reason) {
  Flag flag = declare(written);
  const bool is_switch = flag.takes == Flag::Takes::nothing;
  std::vector<std::string> harmless;
  if (is_switch) harmless = {"false"};
  if (const size_t equals = written.find('='); equals != std::string_view::npos) {
    harmless = split(written.substr(equals + 1), '|');
  }
  flag.set = [reason, harmless, is_switch](const std::string& value) {
    if (std::find(harmless.begin(), harmless.end(), value) != harmless.end()) return;
    if (is_switch || harmless.empty()) fail("is not supported: {}", reason);
    fail("cannot be '{}': {}", abridged(value), reason);
  };
  return flag;
}

// A JSON flag that passes as long as it asks for what happens anyway. `harmless` maps each key to
// such values, or to null if all are.
Flag defaults_only(const char* name, const char* harmless, const char* reason) {
  return object_flag(name, "", [=](const Json& given) {
    const Json allowed = object_in(harmless);
    for (const auto& [key, value] : object_in(given).members()) {
      const bool any = allowed.contains(key) && !allowed[key].present();
      if (!value.present() || any || std::ranges::count(allowed[key].items(), value) > 0) continue;
      fail("cannot set {} to {}: {}", abridged(key), abridged(value.dump()), reason);
    }
    log_info("{} changes nothing: {}", name, reason);
  });
}

std::vector<Flag> flags_of(std::span<const Group> ignored_groups,
                           std::span<const Group> refused_groups) {
  std::vector<Flag> flags;
  const auto add = [&](std::span<const Group> groups, auto make) {
    for (const Group& group : groups) {
      for (const std::string& flag : split(group.flags, ' ')) {
        flags.push_back(make(flag, group.reason));
      }
    }
  };
  add(refused_groups, refused);
  add(ignored_groups, ignored);
  return flags;
}

}  // namespace

std::vector<Flag> vllm_engine_flags() { return flags_of(kIgnoredForEngine, kRefusedForEngine); }

std::vector<Flag> vllm_server_flags() {
  std::vector<Flag> flags = flags_of(kIgnoredForServer, kRefusedForServer);
  flags.push_back(defaults_only(
      "--structured-outputs-config", R"({
      "backend": null, "disable_fallback": null, "disable_any_whitespace": [false],
      "disable_additional_properties": [false], "enable_in_reasoning": [false],
      "reasoning_parser": ["", "qwen3", "deepseek_r1"], "reasoning_parser_plugin": [""]})",
      "structured output runs on xgrammar, after any reasoning, and as the request's schema says"));
  flags.push_back(defaults_only("--reasoning-config", R"({
      "reasoning_parser": ["", "qwen3", "deepseek_r1"],
      "reasoning_start_str": ["", "<think>"], "reasoning_end_str": ["", "</think>"]})",
                                "reasoning lies between <think> and </think>"));
  return flags;
}

}  // namespace nybble

// The native half of nybble.ops. Arrays come as DLPack capsules whose type, device, shape and
// strides the Python half has checked.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/log.h"
#include "engine/startup/planning.h"
#include "kernels/catalog/layouts.h"
#include "kernels/open.h"
#include "kernels/selftest/conformance.h"
#include "python/bindings.h"

namespace nybble::python {
namespace {

using Array = nb::ndarray<>;
using Optional = std::optional<Array>;
// A stream, its state and a workspace.
using Place = std::tuple<uintptr_t, Optional, Optional>;
// A name, a type as safetensors spells it, a shape and host bytes.
using NamedBytes = std::tuple<std::string, std::string, std::vector<int64_t>, Array>;

template <class T>
T* data_of(const Optional& array) {
  return array ? static_cast<T*>(array->data()) : nullptr;
}

int size_of(const Array& array, size_t axis) { return static_cast<int>(array.shape(axis)); }

// Of an array whose first axis counts rows. A lone row's stride can be anything.
int row_stride(const Array& array) {
  if (array.shape(0) > 1) return static_cast<int>(array.stride(0));
  return round_up(static_cast<int>(array.size()), kStrideMultiple);
}

HeadVectors vectors_of(const Array& array) { return {data_of<Bf16>(array), row_stride(array)}; }

HeadScalars scalars_of(const Optional& array) {
  if (!array) return {};
  return {array->data(), row_stride(*array), array->itemsize() == sizeof(float)};
}

PackedSequences sequences_of(const Optional& starts, int count, const Array& tokens) {
  return {data_of<void>(starts), starts && starts->itemsize() == sizeof(int64_t), count,
          size_of(tokens, 0)};
}

// Runs single operations on another library's memory and streams, for one thread at a time.
class OpsDevice {
 public:
  OpsDevice(const std::string& name, int cpu_threads)
      : backend_(open_backend(name, cpu_threads).backend) {}

  Backend& backend() {
    backend_->bind_thread();
    return *backend_;
  }

  // Every kernel in the result has passed its self-check, which allocates and waits on first use.
  // `only` names the one kernel that may serve, if it is not empty.
  std::vector<Selection> select(const std::vector<Problem>& problems,
                                std::optional<int> activation_bits, const std::string& only) {
    SelectionRules rules = selection_rules({.activation_bits = activation_bits}, *backend_);
    if (!only.empty()) rules.built = KernelNames{only};
    ModelNeeds needs;
    for (const Problem& problem : problems) {
      needs.operations.push_back({std::string(problem.op()), problem});
    }
    while (true) {
      rules.failed = failed_;
      std::vector<Selection> selections = select_kernels(problems, rules);
      require_kernels(needs, selections);
      bool proven = true;
      for (size_t i = 0; i < problems.size(); ++i) {
        for (const KernelChoice& choice : selections[i].choices) {
          proven = proven && passes(*choice.kernel, problems[i]);
        }
      }
      if (proven) return selections;
    }
  }

  PackedWeight pack(const HostWeight& weight, Layout layout, void* destination) {
    const size_t bytes = pack_scratch_bytes(layout);
    const DeviceMemory scratch = backend().allocate(bytes);
    PackedWeight packed = backend_->pack(weight, layout, destination, {scratch.get(), bytes});
    backend_->synchronize();
    return packed;
  }

  void launch(const KernelInfo& kernel, const OpArgs& args, Workspace workspace,
              const ForeignStream& stream) {
    const std::unique_ptr<Backend, void (*)(Backend*)> borrowed(
        &backend(), [](Backend* device) { device->use_stream(std::nullopt); });
    borrowed->use_stream(stream);
    (*borrowed->find_launcher(kernel.name))(args, workspace);
  }

 private:
  bool passes(const KernelInfo& kernel, const Problem& problem) {
    std::pair check(&kernel, self_check_problem(problem));
    if (std::find(passed_.begin(), passed_.end(), check) != passed_.end()) return true;
    const CheckResult result = check_kernel(backend(), kernel, problem);
    if (result.passed) {
      passed_.push_back(std::move(check));
    } else {
      log_warning("{} failed its self-check and gives way to the next candidate: {}", kernel.name,
                  result.detail);
      failed_.emplace(kernel.name, result.detail);
    }
    return result.passed;
  }

  std::unique_ptr<Backend> backend_;
  std::vector<std::pair<const KernelInfo*, Problem>> passed_;
  decltype(SelectionRules::failed) failed_;
};

// The kernel that one launch gets.
struct Launch {
  OpsDevice* device;
  const KernelInfo* kernel;
  size_t workspace_bytes;

  void run(const OpArgs& args, const Place& place) const {
    const auto& [stream, state, workspace] = place;
    const nb::gil_scoped_release release;
    device->launch(*kernel, args, {data_of<void>(workspace), workspace_bytes},
                   // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds a stream as a number.
                   {reinterpret_cast<void*>(stream), data_of<void>(state)});
  }
};

struct Kernels {
  OpsDevice* device;
  Problem problem;
  Selection selection;

  Launch for_size(int num_tokens, int sequences, bool ragged) const {
    // longest() asks only whether there are starts.
    const PackedSequences packed{ragged ? this : nullptr, false, sequences, num_tokens};
    const KernelInfo& kernel = selection.kernel_for(packed.longest());
    return {device, &kernel,
            workspace_bytes(kernel, problem, {num_tokens, sequences}, device->backend().device())};
  }
};

Kernels select_one(OpsDevice& device, const Problem& problem, const std::string& only) {
  const nb::gil_scoped_release release;
  return {&device, problem, device.select({problem}, std::nullopt, only).front()};
}

struct Layer {
  PackedWeight weight;
  std::vector<Kernels> by_output;  // BF16, FP32 and added to FP32
};

Tensor tensor_of(const NamedBytes& named) {
  constexpr std::string_view kTypes[] = {"F32", "BF16", "F16", "F8_E4M3", "U8", "I32"};
  const auto& [name, type, shape, bytes] = named;
  const auto index = std::find(std::begin(kTypes), std::end(kTypes), type) - kTypes;
  static_assert(std::size(kTypes) == static_cast<size_t>(Dtype::other));
  return {name, static_cast<Dtype>(index), type, shape, {data_of<uint8_t>(bytes), bytes.size()}};
}

// `allocate` gives device memory that the caller keeps for as long as the layer.
Layer make_layer(OpsDevice& device, const std::vector<std::vector<NamedBytes>>& tensors,
                 const std::vector<int>& part_sizes, int size_k, bool gated,
                 std::optional<int> activation_bits, int gptq_version,
                 const nb::callable& allocate) {
  std::vector<LoosePart> parts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    parts.push_back({part_sizes.at(i), {}});
    for (const NamedBytes& named : tensors[i]) parts.back().tensors.push_back(tensor_of(named));
  }
  const HostWeight weight = read_loose_weight(parts, size_k, gated, gptq_version);
  std::vector<Problem> problems{LinearProblem{weight.desc, gated ? kSwigluOutput : kBf16Output}};
  if (!gated) {
    problems.emplace_back(LinearProblem{weight.desc, kF32Output});
    problems.emplace_back(LinearProblem{weight.desc, kResidualAdd});
  }
  const std::vector<Selection> selections = device.select(problems, activation_bits, "");
  const Layout layout = selections.front().layout;
  const auto memory = nb::cast<Array>(allocate(packed_bytes(layout, weight.desc)));
  Layer layer{device.pack(weight, layout, memory.data())};
  for (size_t i = 0; i < problems.size(); ++i) {
    layer.by_output.push_back({&device, problems[i], selections[i]});
  }
  return layer;
}

void linear(const Launch& launch, const Place& place, const Layer& layer, const Array& x,
            const Array& out, int output) {
  launch.run(LinearArgs{&layer.weight, data_of<Bf16>(x), row_stride(x), size_of(x, 0),
                        layer.by_output.at(output).problem.as<LinearProblem>().epilogue, out.data(),
                        row_stride(out)},
             place);
}

void delta_rule(const Launch& launch, const Place& place, const Optional& starts, int sequences,
                const Array& q, const Array& k, const Array& v, const Optional& g,
                const Optional& beta, const Optional& a_log, const Optional& dt_bias,
                const Optional& initial_state, const Optional& final_state, const Array& out,
                float beta_range, float scale, bool normalized, bool value_major) {
  launch.run(DeltaRuleArgs{size_of(q, 1), size_of(v, 1), sequences_of(starts, sequences, q),
                           vectors_of(q), vectors_of(k), vectors_of(v), scalars_of(g),
                           scalars_of(beta), scalars_of(a_log), scalars_of(dt_bias), beta_range,
                           scale, normalized, data_of<float>(initial_state),
                           data_of<float>(final_state), value_major, data_of<Bf16>(out)},
             place);
}

void solve_tril(const Launch& launch, const Place& place, const Optional& starts, int sequences,
                const Array& a, const Array& out) {
  launch.run(SolveTrilArgs{size_of(a, 1), size_of(a, 2), sequences_of(starts, sequences, a),
                           data_of<float>(a), out.data(), out.itemsize() == sizeof(float)},
             place);
}

}  // namespace

// nybble.ops never closes a device, so that what points to one need not keep it alive.
void bind_ops(nb::module_& module) {
  nb::class_<Launch>(module, "Launch")
      .def_prop_ro("kernel", [](const Launch& launch) { return std::string(launch.kernel->name); })
      .def_ro("workspace_bytes", &Launch::workspace_bytes)
      .def("linear", linear)
      .def("delta_rule", delta_rule)
      .def("solve_tril", solve_tril);
  nb::class_<Kernels>(module, "Kernels").def("for_size", &Kernels::for_size);
  nb::class_<Layer>(module, "Layer")
      .def_prop_ro("format",
                   [](const Layer& layer) { return format_name(layer.weight.desc.format); })
      .def("for_tokens", [](const Layer& layer, int num_tokens, int output) {
        return layer.by_output.at(output).for_size(num_tokens, 1, false);
      });
  nb::class_<OpsDevice>(module, "OpsDevice")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("stream_state_bytes",
                   [](OpsDevice& device) { return device.backend().stream_state_bytes(); })
      .def("capture_id",
           [](OpsDevice& device, uintptr_t stream) {
             // NOLINTNEXTLINE(performance-no-int-to-ptr)
             return device.backend().capture_id(reinterpret_cast<void*>(stream));
           })
      .def("layer", make_layer)
      .def("delta_rule",
           [](OpsDevice& device, int key_heads, int value_heads, bool recurrent) {
             return select_one(device, DeltaRuleProblem{{key_heads, value_heads}},
                               recurrent ? "delta_rule_recurrent" : "");
           })
      .def("solve_tril", [](OpsDevice& device, int size, bool f32) {
        return select_one(device, SolveTrilProblem{size, f32}, "");
      });
}

}  // namespace nybble::python

#include "codegen/cuda/backend.h"

#include <algorithm>

#include "codegen/cuda/kernel_emitter.h"
#include "codegen/cuda/schedule.h"
#include "codegen/cuda/toolchain.h"
#include "embedded_headers.h"
#include "graphopt/abi.h"
#include "support/format.h"

namespace graphopt::cuda {
namespace {

void refuse_host_decisions(const Step& step, const RoutineCall& call) {
  const std::string place = step.node != nullptr ? describe(*step.node) : std::string(call.name());
  if (!call.is<BindSize, Routines::Cond, Routines::WhileLoop>()) return;
  fail<UnsupportedError>(
      "{} takes a size or a branch from the data, which the CUDA target does not support", place);
}

void choose_numerics(RoutineCall& call, const Options& options) {
  std::visit(
      [&](auto& routine) {
        if constexpr (requires { routine.window; }) {
          routine.window.allows_tf32 = options.tf32_convolutions;
          routine.window.is_deterministic = options.deterministic_convolutions;
        } else if constexpr (requires { routine.scoring; }) {
          routine.scoring.is_deterministic = options.deterministic;
        } else if constexpr (requires { routine.allows_tf32; }) {
          routine.allows_tf32 = options.tf32_products;
        }
      },
      call.description);
}

bool has_varying_sums(const Launch& launch) {
  if (const auto* kernel = std::get_if<Kernel>(&launch.work))
    return depends_on_order(kernel->members.front().computation);
  const auto* gradient =
      std::get_if<Routines::AttentionGradient>(&std::get<RoutineCall>(launch.work).description);
  return gradient != nullptr && is_half(gradient->query.value().type.dtype);
}

bool is_convolution(const Launch& launch) {
  const auto* call = std::get_if<RoutineCall>(&launch.work);
  return call != nullptr && call->is<Routines::Convolution, Routines::ConvolutionInputGradient,
                                     Routines::ConvolutionWeightGradient>();
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Options options) : options_(std::move(options)) {}

  [[nodiscard]] std::string name() const override { return "cuda"; }
  [[nodiscard]] LoweringStyle lowering_style() const override {
    return {.is_for_gpu = true, .orders_scatters = options_.deterministic};
  }
  [[nodiscard]] bool replays() const override { return options_.replays; }

  [[nodiscard]] unsigned varying(const std::vector<Launch>& launches) const override {
    unsigned flags = 0;
    if (!options_.deterministic && std::ranges::any_of(launches, has_varying_sums))
      flags |= GRAPHOPT_VARYING_SUMS;
    if (!options_.deterministic_convolutions && std::ranges::any_of(launches, is_convolution))
      flags |= GRAPHOPT_VARYING_CONVOLUTIONS;
    return flags;
  }

  // Everything moves to the GPU. That is right for a graph that was captured on the CPU, and for
  // the scalars and constants beside a GPU's tensors, but not for what the caller keeps elsewhere.
  void check_devices(const Graph& graph) const override {
    std::vector<const Value*> ports;
    for (const Input& input : graph.inputs()) {
      const TensorType& type = input.value->type();
      if (input.integer && input.value->is_used())
        fail<UnsupportedError>(
            "the integer '{}' stays on the host, so it cannot be used as a tensor", input.label);
      if (type.rank() > 0 || type.device != "cpu") ports.push_back(input.value);
    }
    for (const Exit& exit : graph.exits()) {
      ports.push_back(exit.value);
      if (exit.input >= 0) ports.push_back(graph.inputs()[exit.input].value);
    }
    for (const Value* port : ports) {
      const std::string& device = port->type().device;
      if (device != "cpu" && !device.starts_with("cuda"))
        fail<UnsupportedError>("'{}' is on device {}, but the target is CUDA", port->name(),
                               device);
      if (device != ports[0]->type().device) {
        fail<UnsupportedError>("'{}' is on {} and '{}' on {}, but a library runs on one device",
                               ports[0]->name(), ports[0]->type().device, port->name(), device);
      }
    }
  }

  [[nodiscard]] std::vector<Launch> schedule(LoopProgram& program) const override {
    for (Step& step : program.steps) {
      auto* call = std::get_if<RoutineCall>(&step.work);
      if (call == nullptr) continue;
      refuse_host_decisions(step, *call);
      choose_numerics(*call, options_);
    }
    return cuda::schedule(program, options_.deterministic);
  }

  [[nodiscard]] KernelSource emit(const Kernel& kernel,
                                  const std::vector<Buffer>& buffers) const override {
    return emit_kernel(kernel, buffers);
  }

  // Attention has a factory for each dtype, so that nvcc compiles only the kernels that are used.
  [[nodiscard]] std::string factory(const RoutineCall& call) const override {
    const auto suffix = [](const auto& routine) -> std::string {
      if constexpr (requires { routine.query; })
        return fmt::format("_{}", routine.query.value().type.dtype);
      return "";
    };
    return fmt::format("cuda_{}{}", call.name(), std::visit(suffix, call.description));
  }

  [[nodiscard]] std::string kernel_type() const override { return "LaunchFunction"; }

  [[nodiscard]] std::string definition(const KernelText& kernel) const override {
    return fmt::format(
        "namespace {0}_code {{\n{1}}}  // namespace {0}_code\n\n"
        "int {0}(const GridLaunch& grid) {{ return {0}_code::launch(grid); }}\n\n",
        kernel.name(), kernel.body);
  }

  // NVIDIA's headers for the half types take longer to compile than most kernels.
  [[nodiscard]] std::string prelude(std::span<const KernelText> kernels) const override {
    const bool has_halves = std::ranges::any_of(kernels, [](const KernelText& kernel) {
      return kernel.body.find("f16(") != std::string::npos;
    });
    return std::string(kCudaHeaders) + (has_halves ? kCudaHalfHeaders : "");
  }

  [[nodiscard]] SharedBytes build(const Source& source, const std::vector<Input>& inputs,
                                  const Progress& progress,
                                  std::vector<std::filesystem::path>& kernel_files) const override {
    return build_library(*this, source, inputs, options_.arch, progress, kernel_files);
  }

 private:
  Options options_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(Options options) {
  return std::make_unique<CudaBackend>(std::move(options));
}

}  // namespace graphopt::cuda

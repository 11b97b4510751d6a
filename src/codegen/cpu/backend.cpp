#include "codegen/cpu/backend.h"

#include "codegen/building.h"
#include "codegen/cpu/epilogues.h"
#include "codegen/cpu/kernel_emitter.h"
#include "codegen/cpu/schedule.h"
#include "codegen/fusion.h"
#include "codegen/native_files.h"
#include "embedded_headers.h"
#include "support/format.h"

namespace graphopt::cpu {
namespace {

// Products, convolutions and attention choose their instructions at run time, whatever this is.
std::string machine_flag(const std::string& arch) {
#ifdef __x86_64__
  constexpr const char* kBaseline = "x86-64";
#else
  constexpr const char* kBaseline = "armv8-a";
#endif
  return "-march=" + (arch == "portable" ? kBaseline : arch);
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::string arch) : arch_(std::move(arch)) {}

  [[nodiscard]] std::string name() const override { return "cpu"; }

  void check_devices(const Graph& graph) const override {
    const auto check = [](const Value* value) {
      if (value == nullptr || value->type().device == "cpu") return;
      const std::string& device = value->type().device;
      fail<UnsupportedError>("'{}' is on device {}, but the target is the CPU{}", value->name(),
                             device,
                             device.starts_with("cuda") ? "\n  help: add --target cuda" : "");
    };
    for (const Input& input : graph.inputs()) check(input.value);
    for (const Node* node : graph.nodes()) {
      for (const Value* result : node->results()) check(result);
    }
  }

  [[nodiscard]] std::vector<Launch> schedule(LoopProgram& program) const override {
    std::vector<Launch> launches = fuse(program);
    attach_epilogues(launches, program.buffers);
    return cpu::schedule(std::move(launches), program.buffers);
  }
  [[nodiscard]] KernelSource emit(const Kernel& kernel,
                                  const std::vector<Buffer>& /*buffers*/) const override {
    return emit_kernel(kernel);
  }
  [[nodiscard]] std::string factory(const RoutineCall& call) const override {
    return std::string(call.name());
  }
  [[nodiscard]] std::string kernel_type() const override { return "KernelFunction"; }

  [[nodiscard]] std::string definition(const KernelText& kernel) const override {
    return fmt::format(
        "bool {}(const KernelCall& call, i64 begin, i64 end, i64 part, char* scratch, Fault* "
        "fault) {{\n{}}}\n\n",
        kernel.name(), kernel.body);
  }
  [[nodiscard]] std::string prelude(std::span<const KernelText> /*kernels*/) const override {
    return kCpuHeaders;
  }

  [[nodiscard]] SharedBytes build(const Source& source, const std::vector<Input>& inputs,
                                  const Progress& progress,
                                  std::vector<std::filesystem::path>& kernel_files) const override {
    std::vector<Unit> units = {{table_unit(*this, source), compile_command("-O0")}};
    for (std::string& text : kernel_units(*this, source))
      units.push_back({std::move(text), compile_command("-O2")});
    Workshop workshop;
    std::string identity;
    try {
      identity = describe_compiler(workshop);
      workshop.compile(units, identity, progress);
    } catch (const SystemError& error) {
      if (std::string_view(error.what()).find("-march=") == std::string_view::npos) throw;
      fail("'{}' is not a CPU that the compiler knows: {}", arch_, error.what());
    }
    workshop.add_weights(inputs);
    const std::string onednn = GRAPHOPT_ONEDNN_DIR;  // NOLINT(readability-redundant-string-init)
    const Command for_kernels = {host_compiler(), "-O3",      machine_flag(arch_),
                                 "-fPIC",         "-fopenmp", "-fno-math-errno"};
    Command options = add_native_files(workshop, source, {for_kernels, {}, identity}, kernel_files);
    options.insert(options.end(), {"-fopenmp", "-ldl"});
    if (!onednn.empty()) options.insert(options.end(), {"-L" + onednn, "-ldnnl"});
    // With nothing to find, the search path only keeps room for a bundle's.
    return workshop.link({host_compiler()}, options, onednn.empty() ? "/dev/null" : onednn,
                         source.routines.contains("torch_call"));
  }

 private:
  // No fast math and no contraction: an expression must give the same bits wherever it is fused.
  [[nodiscard]] Command compile_command(const char* optimization) const {
    return {host_compiler(),
            "-std=c++20",
            optimization,
            machine_flag(arch_),
            "-fPIC",
            "-fvisibility=hidden",
            "-fwrapv",
            "-ffp-contract=off",
            "-fno-math-errno",
            "-fno-trapping-math",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-fno-tree-vectorize",
            "-pipe",
            "-w"};
  }

  // For the cache's keys. `g++ -###` prints its version, and what "native" means on this CPU.
  [[nodiscard]] std::string describe_compiler(const Workshop& workshop) const {
    Command command = compile_command("-O2");
    command.insert(command.end(), {"-###", "-fsyntax-only", "unit.cpp"});
    write_file(workshop.folder() / "unit.cpp", "");
    return workshop.run(command);
  }

  std::string arch_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::string arch) {
  return std::make_unique<CpuBackend>(std::move(arch));
}

}  // namespace graphopt::cpu

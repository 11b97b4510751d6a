// All that depends on the kind of machine, from the loop IR down.
#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "codegen/kernel_source.h"
#include "codegen/source.h"
#include "support/files.h"

namespace graphopt {

using Progress = std::function<void(int done, int total)>;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // The runtime has NAME_device and make_NAME_kernel.
  [[nodiscard]] virtual std::string name() const = 0;
  // Throws an UnsupportedError for a graph whose tensors are elsewhere.
  virtual void check_devices(const Graph& graph) const = 0;
  [[nodiscard]] virtual LoweringStyle lowering_style() const { return {}; }
  // Fuses and schedules. It may add buffers.
  [[nodiscard]] virtual std::vector<Launch> schedule(LoopProgram& program) const = 0;

  // Program::varying and Program::replays.
  [[nodiscard]] virtual unsigned varying(const std::vector<Launch>& /*launches*/) const {
    return 0;
  }
  [[nodiscard]] virtual bool replays() const { return false; }

  [[nodiscard]] virtual KernelSource emit(const Kernel& kernel,
                                          const std::vector<Buffer>& buffers) const = 0;
  // The runtime function that makes the routine, without its "make_".
  [[nodiscard]] virtual std::string factory(const RoutineCall& call) const = 0;
  // The function type of a kernel, as program.h names it.
  [[nodiscard]] virtual std::string kernel_type() const = 0;
  [[nodiscard]] virtual std::string definition(const KernelText& kernel) const = 0;
  // What those definitions need before them.
  [[nodiscard]] virtual std::string prelude(std::span<const KernelText> kernels) const = 0;

  // Returns the library's bytes. It holds the stored weights of `inputs`, which are each entry
  // point's in turn. The files that its native kernels are made of go into `kernel_files`.
  [[nodiscard]] virtual SharedBytes build(
      const Source& source, const std::vector<Input>& inputs, const Progress& progress,
      std::vector<std::filesystem::path>& kernel_files) const = 0;
};

}  // namespace graphopt

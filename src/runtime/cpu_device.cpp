// OpenMP's threads, and the routine that shares a kernel's rows among them.
#include <dlfcn.h>

#include <mutex>
#include <optional>
#include <utility>

#include "runtime/device.h"
#include "runtime/failure.h"
#include "runtime/isa.h"
#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

thread_local u64 running_seed = 0;

// Routines that ask OpenMP how many threads there are must get the plan's answer.
class Entered {
 public:
  Entered(int threads, u64 seed)
      : threads_(omp_get_max_threads()), seed_(std::exchange(running_seed, seed)) {
    if (threads != threads_) omp_set_num_threads(threads);
  }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    if (omp_get_max_threads() != threads_) omp_set_num_threads(threads_);
    running_seed = seed_;
  }

 private:
  int threads_;
  u64 seed_;
};

// GNU's OpenMP keeps its threads for the next call, and they crash if its code is unloaded together
// with this library. The library itself can still be unloaded.
void keep_openmp_loaded() {
  Dl_info openmp{};
  if (dladdr(reinterpret_cast<void*>(&omp_get_max_threads), &openmp) != 0)
    dlopen(openmp.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

class Cpu final : public Device {
 public:
  Cpu() : Device(kDLCPU) { keep_openmp_loaded(); }

  [[nodiscard]] int context_for(const Program& /*program*/,
                                const DLTensor* /*inputs*/) const override {
    const int simulated = simulated_threads();
    return simulated > 0 ? simulated : omp_get_max_threads();
  }
  void enter(int context, const graphopt_call* call,
             const std::function<void()>& action) const override {
    const Entered entered(context, call != nullptr ? call->seed : 0);
    std::optional<Simulation> simulation;
    if (simulated_threads() > 0) simulation.emplace();
    action();
  }
  void keep_threads(const std::function<void()>& action) const override { Team::lead(action); }
};

class CpuKernel final : public Routine {
 public:
  explicit CpuKernel(const RoutineSpec& spec)
      : kernel_(spec.step->kernel.on_host), reals_(spec.description.reals) {
    DescriptionDecoder<Operand> decoder(spec.description);
    settings_ = decoder.take<Routines::CpuKernel>();
    integers_ = decoder.remaining_integers();
    threads_ = useful_threads(static_cast<double>(settings_.work), spec.threads);
    Checked exact;
    scratch_bytes_ = exact.multiply(settings_.scratch_bytes, threads_);
    if (exact.overflowed)
      throw Failure(GRAPHOPT_BAD_ARGUMENT, "a kernel's scratch memory overflows 64 bits");
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(void* const* data, std::byte* scratch) const override {
    if (is_epilogue() && settings_.rows < threads_) {
      return for_each_task(threads_, threads_, [&](int64_t part, int) {
        const Interval columns = share(settings_.columns, part, threads_, cache_line);
        run_tile(data, {0, settings_.rows, columns.begin, columns.end});
      });
    }
    const KernelCall call{data, integers_.data(), reals_.data(), running_seed,
                          0,    settings_.columns};
    const i64 rows = settings_.rows;
    const i64 rows_per_part = settings_.rows_per_part;
    const i64 parts =
        rows_per_part > 0 ? ceil_div(rows, rows_per_part) : std::min<i64>(rows, threads_);
    std::mutex mutex;
    i64 failed_part = parts;
    Fault first_fault{};
    for_each_task(threads_, parts, [&](i64 part, int worker) {
      const Interval own = rows_per_part > 0
                               ? block_at(part * rows_per_part, rows_per_part, {0, rows})
                               : share(rows, part, parts);
      char* own_scratch = reinterpret_cast<char*>(scratch) + (worker * settings_.scratch_bytes);
      Fault fault{};
      if (kernel_(call, own.begin, own.end, part, own_scratch, &fault)) return;
      const std::scoped_lock lock(mutex);
      if (part > failed_part) return;
      failed_part = part;
      first_fault = fault;
    });
    if (failed_part < parts) throw Failure(first_fault);
  }

  [[nodiscard]] bool is_epilogue() const override { return settings_.columns > 0; }

  // An epilogue cannot fail, and needs neither a seed nor scratch memory.
  void run_tile(void* const* data, Tile tile) const override {
    kernel_({data, integers_.data(), reals_.data(), 0, tile.first_column, tile.end_column},
            tile.first_row, tile.end_row, 0, nullptr, nullptr);
  }

 private:
  KernelFunction* kernel_;
  Routines::CpuKernel settings_;
  std::vector<int64_t> integers_;
  std::vector<double> reals_;
  int threads_;
  size_t scratch_bytes_;
};

}  // namespace

const Device& cpu_device() {
  static const Cpu cpu;
  return cpu;
}

RoutinePointer make_cpu_kernel(const RoutineSpec& spec) {
  return std::make_unique<CpuKernel>(spec);
}

}  // namespace graphopt::runtime

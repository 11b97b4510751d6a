#include "codegen/cuda/toolchain.h"

#include <dlfcn.h>

#include <algorithm>
#include <regex>

#include "codegen/building.h"
#include "codegen/cuda/nvidia_libraries.h"
#include "codegen/native_files.h"
#include "support/environment.h"
#include "support/format.h"
#include "support/stable_hash.h"

namespace graphopt::cuda {
namespace {

namespace fs = std::filesystem;

fs::path require_nvcc() {
  if (fs::path nvcc = find_nvcc(); !nvcc.empty()) return nvcc;
  fail<SystemError>(
      "the CUDA target needs nvcc, which was not found\n  help: install the CUDA toolkit, "
      "and put nvcc on PATH or name it in GRAPHOPT_NVCC; --emit source needs neither");
}

// Asks the driver, which is loaded only for this.
std::string arch_of_first_gpu() {
  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR, without including cuda.h.
  constexpr int kMajorVersion = 75;
  constexpr int kMinorVersion = 76;
  int major = 0;
  int minor = 0;
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) {
    const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
    const auto ask =
        reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
    if (start != nullptr && ask != nullptr && start(0) == 0 && ask(&major, kMajorVersion, 0) == 0 &&
        ask(&minor, kMinorVersion, 0) == 0)
      return fmt::format("sm_{}{}", major, minor);
  }
  fail("this machine has no GPU to compile for\n  help: name one, as in --arch sm_90");
}

// nvcc adds PTX, from which a driver compiles for any later GPU.
std::string arch_flag(const std::string& arch) {
  if (arch == "native") return "-arch=" + arch_of_first_gpu();
  if (arch == "portable") return "-arch=sm_80";
  if (!arch.starts_with("sm_")) fail("'{}' is not a GPU's architecture, such as sm_90", arch);
  return "-arch=" + arch;
}

// From what `nvcc --version` prints.
std::string major_version(const std::string& printed) {
  std::smatch found;
  std::regex_search(printed, found, std::regex(R"(release (\d+))"));
  return found.str(1);
}

std::string including(std::string_view file) {
  return fmt::format("#include \"runtime/cuda/{}\"\n", file);
}

// Defines the factory with this name, such as cuda_attention_gradient_bf16.
std::string attention_unit(const std::string& routine) {
  std::string type = routine.substr(routine.rfind('_') + 1);
  std::ranges::transform(type, type.begin(),
                         [](unsigned char letter) { return std::toupper(letter); });
  return including("attention.h") +
         fmt::format(
             "namespace graphopt::runtime {{\nRoutinePointer make_{}(const RoutineSpec& spec) {{\n"
             "  return cuda::make_attention<cuda::Float::{}, {}>(spec);\n}}\n}}\n",
             routine, type, routine.starts_with("cuda_attention_gradient"));
}

bool uses(const Source& source, std::string_view prefix) {
  return std::ranges::any_of(source.routines,
                             [&](const std::string& name) { return name.starts_with(prefix); });
}

bool has_half_attention(const Source& source) {
  return std::ranges::any_of(source.routines, [](const std::string& name) {
    return name.starts_with("cuda_attention") && name.ends_with("16");
  });
}

bool uses_cublas(const Source& source) {
  return uses(source, "cuda_matmul") || uses(source, "cuda_projected_loss");
}

bool uses_cudnn(const Source& source) {
  return uses(source, "cuda_convolution") || has_half_attention(source);
}

std::vector<std::string> runtime_units(const Source& source) {
  std::vector<std::string> units = {including("device.cpp") + including("replay.cpp")};
  if (uses(source, "cuda_copy") || uses_cublas(source) || uses_cudnn(source))
    units.push_back(including("copy.cpp"));
  if (uses_cublas(source)) units.push_back(including("matmul.cpp") + including("tiled_matmul.cpp"));
  if (has_half_attention(source)) units.push_back(including("cudnn_attention.cpp"));
  for (const std::string file : {"convolution", "projected_loss", "torch_call", "native_call"}) {
    if (uses(source, "cuda_" + file)) units.push_back(including(file + ".cpp"));
  }
  for (const std::string& routine : source.routines) {
    if (routine.starts_with("cuda_attention")) units.push_back(attention_unit(routine));
  }
  return units;
}

// It holds no kernel, so it serves every GPU. Optimizing it would take a minute more.
Unit cudnn_unit(const fs::path& nvcc, const NvidiaLibrary& cudnn) {
  const fs::path sources = library_directory() / "graphopt/src";
  Command command = {nvcc, "-ccbin",     host_compiler(),
                     "-x", "c++",        "-std=c++20",
                     "-w", "-Xcompiler", "-fPIC,-fvisibility=hidden,-ffunction-sections",
                     "-I", sources};
  command.insert(command.end(), cudnn.include_options.begin(), cudnn.include_options.end());
  std::string identity = cudnn.identity;
  for (const char* file : {"cudnn_graphs.cpp", "cudnn_graphs.h", "float_type.h"})
    identity += read_file(sources / "runtime/cuda" / file);
  return {fmt::format("// {}\n{}", stable_hash(identity), including("cudnn_graphs.cpp")), command,
          /*takes_long=*/true};
}

// Turns the compiler's complaint about something that is not installed into advice.
void explain_missing(std::string_view log, const std::string& arch) {
  const auto says = [&](std::string_view text) { return log.find(text) != std::string_view::npos; };
  if (says("gpu architecture")) fail("'{}' is not an architecture that nvcc knows: {}", arch, log);
  if (says("cudnn_frontend.h: No such file")) {
    fail<SystemError>(
        "convolutions and half-precision attention need NVIDIA's frontend for cuDNN, which was not "
        "found\n  help: pip install --no-deps nvidia-cudnn-frontend=={}",
        GRAPHOPT_CUDNN_FRONTEND_VERSION);
  }
  if (says("cudnn.h: No such file")) {
    fail<SystemError>(
        "convolutions and half-precision attention need cuDNN 9, which was not found\n  help: "
        "install PyTorch's CUDA build with pip, or name the folder with cuDNN's include/ and lib/ "
        "in GRAPHOPT_CUDNN");
  }
}

// Stands for the runtime's sources in the cache's keys. A sum does not depend on the files' order.
uint64_t hash_of_files(const fs::path& folder) {
  uint64_t sum = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) sum += stable_hash(read_file(entry.path()));
  }
  return sum;
}

}  // namespace

fs::path find_nvcc() {
  if (const std::string chosen = environment_variable("GRAPHOPT_NVCC"); !chosen.empty())
    return find_program(chosen);
  Command places = {"nvcc", "/usr/local/cuda/bin/nvcc"};
  if (const std::string home = environment_variable("CUDA_HOME"); !home.empty())
    places.insert(places.begin(), home + "/bin/nvcc");
  for (const std::string& place : places) {
    if (fs::path found = find_program(place); !found.empty()) return found;
  }
  return {};
}

SharedBytes build_library(const Backend& backend, const Source& source,
                          const std::vector<Input>& inputs, const std::string& arch,
                          const Progress& progress, std::vector<fs::path>& kernel_files) {
  const fs::path nvcc = require_nvcc();
  const fs::path installed = library_directory() / "graphopt";
  Workshop workshop;
  const std::string version = workshop.run({nvcc, "--version"});
  std::vector<NvidiaLibrary> libraries;
  const Command driver = {nvcc, "-ccbin", host_compiler(), arch_flag(arch)};
  // With no contraction, an expression gives the same bits wherever it is fused. The names of
  // nvcc's own files and the source's path end up in the object, so both are made the same each
  // time.
  Command compile = driver;
  compile.insert(compile.end(), {"-x", "cu", "-std=c++20", "-O2", "--fmad=false", "--keep",
                                 "-Xcudafe", "--orig_src_path_name=unit.cpp", "-w", "-Xcompiler",
                                 "-fPIC,-fvisibility=hidden"});
  std::vector<Unit> units = {
      {table_unit(backend, source),
       {host_compiler(), "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-w"}}};
  for (std::string& text : kernel_units(backend, source))
    units.push_back({std::move(text), compile});
  compile.insert(compile.end(), {"-I", installed / "src", "-I", installed / "include"});
  const NvidiaLibrary cublas = find_cublas(major_version(version));
  if (uses_cublas(source)) libraries.push_back(cublas);
  compile.insert(compile.end(), cublas.include_options.begin(), cublas.include_options.end());
  const uint64_t sources = hash_of_files(installed / "src") + hash_of_files(installed / "include");
  for (const std::string& text : runtime_units(source))
    units.push_back({fmt::format("// {}\n{}", sources, text), compile});
  if (uses_cudnn(source)) units.push_back(cudnn_unit(nvcc, libraries.emplace_back(find_cudnn())));

  const std::string identity = version + workshop.run({host_compiler(), "--version"}) +
                               environment_variable("NVCC_PREPEND_FLAGS") +
                               environment_variable("NVCC_APPEND_FLAGS");
  try {
    workshop.compile(units, identity, progress);
  } catch (const SystemError& error) {
    explain_missing(error.what(), arch);
    throw;
  }
  workshop.add_weights(inputs);
  // With its own C++ library, it loads into whichever Python the GPU's machine has.
  Command options = {"--no-device-link", "-Xcompiler", "-static-libstdc++,-static-libgcc,-s"};
  Command for_kernels = driver;
  for_kernels.insert(for_kernels.end(), {"-O3", "-Xcompiler", "-fPIC"});
  std::ranges::move(
      add_native_files(workshop, source, {{host_compiler(), "-O3", "-fPIC"}, for_kernels, identity},
                       kernel_files),
      std::back_inserter(options));
  const fs::path toolkit = fs::canonical(nvcc).parent_path().parent_path();
  std::string search_path = fmt::format("{0}/lib64:{0}/lib", toolkit.string());
  for (const NvidiaLibrary& library : libraries) {
    options.push_back("-l:" + library.file);
    if (library.folder.empty()) continue;
    options.insert(options.end(), {"-L", library.folder});
    search_path.insert(0, library.folder.string() + ":");
  }
  return workshop.link(driver, options, search_path, uses(source, "cuda_torch_call"));
}

}  // namespace graphopt::cuda

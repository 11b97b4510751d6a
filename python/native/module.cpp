// The Python face of call.h. Its types are declared in _graphopt.pyi.
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bridge/dtypes.h"
#include "call.h"
#include "gpu.h"
#include "pool.h"
#include "runtime/overlap.h"

namespace graphopt::python {
namespace {

namespace py = pybind11;
using Handle = std::shared_ptr<Library>;

at::Tensor to_input(py::handle value, const graphopt_port& port) {
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  const bool is_integer = port.flags & GRAPHOPT_INTEGER;
  TORCH_CHECK_TYPE(is_integer && PyIndex_Check(value.ptr()), "input '", port.name, "' must be ",
                   is_integer ? "an int" : "a tensor", ", not ", Py_TYPE(value.ptr())->tp_name);
  return c10::scalar_to_tensor(value.cast<int64_t>());
}

Tensors to_inputs(const Library& library, const py::tuple& values) {
  const Ports ports = library.inputs();
  TORCH_CHECK_TYPE(values.size() == ports.size(), "expected ", ports.size(), " inputs, found ",
                   values.size());
  Tensors inputs;
  inputs.reserve(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const py::handle value = PyTuple_GET_ITEM(values.ptr(), i);
    inputs.push_back(value.is_none() && library.reads_in_place(i) ? at::Tensor()
                                                                  : to_input(value, ports[i]));
  }
  return inputs;
}

py::tuple to_tuple(Tensors tensors) {
  py::tuple tuple(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) tuple[i] = py::cast(std::move(tensors[i]));
  return tuple;
}

py::handle refused_error;  // _graphopt.Refused

template <class Function>
auto without_gil(Function function) {
  try {
    const py::gil_scoped_release release;
    return function();
  } catch (const Refusal& refusal) {
    PyErr_SetString(refused_error.ptr(), refusal.what());
    throw py::error_already_set();
  } catch (const NoGpu& error) {
    PyErr_SetString(py::module_::import("graphopt._errors").attr("Error").ptr(), error.what());
    throw py::error_already_set();
  }
}

Handle open_library(const std::string& path) {
  HANDLE_TH_ERRORS
  return std::make_shared<Library>(path);
  END_HANDLE_TH_ERRORS_PYBIND
}

std::vector<Handle> entry_points(const Handle& library) {
  HANDLE_TH_ERRORS
  std::vector<Handle> entries = {library};
  while (std::ssize(entries) < library->entry_count())
    entries.push_back(std::make_shared<Library>(*library, static_cast<int>(entries.size())));
  return entries;
  END_HANDLE_TH_ERRORS_PYBIND
}

py::tuple call_with_autograd(const Handle& library, const py::args& values) {
  HANDLE_TH_ERRORS
  const Tensors inputs = to_inputs(*library, values);
  return to_tuple(without_gil([&] { return call(library, inputs); }));
  END_HANDLE_TH_ERRORS_PYBIND
}

py::tuple infer(const Library& library, const py::args& values) {
  HANDLE_TH_ERRORS
  const Tensors inputs = to_inputs(library, values);
  return to_tuple(without_gil([&] { return run_forward(library, inputs).outputs; }));
  END_HANDLE_TH_ERRORS_PYBIND
}

py::tuple forward(const Library& library, const py::args& values) {
  HANDLE_TH_ERRORS
  const Tensors inputs = to_inputs(library, values);
  const ForwardResult result = without_gil([&] { return run_forward(library, inputs); });
  const Tensors ports = saved_ports(library, inputs, result);
  return py::make_tuple(to_tuple(result.outputs), to_tuple(ports),
                        std::make_shared<SavedValues>(library, result.plan, result.arena, ports));
  END_HANDLE_TH_ERRORS_PYBIND
}

py::tuple backward(const Library& library, const Tensors& ports, SavedValues& saved,
                   const std::vector<std::optional<at::Tensor>>& optional_tangents) {
  HANDLE_TH_ERRORS
  Tensors tangents;
  for (const auto& tangent : optional_tangents) tangents.push_back(tangent.value_or(at::Tensor()));
  return to_tuple(without_gil([&] { return run_backward(library, saved, ports, tangents); }));
  END_HANDLE_TH_ERRORS_PYBIND
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  const auto footprint = [](const at::Tensor& tensor) {
    return runtime::Footprint{tensor.storage_offset() * tensor.element_size(),
                              tensor.element_size(), tensor.sizes(), tensor.strides()};
  };
  return a.numel() > 0 && b.numel() > 0 && runtime::may_share_bytes(footprint(a), footprint(b));
}

void synchronize(const Library& library) {
  HANDLE_TH_ERRORS
  without_gil([&] { library.synchronize(); });
  END_HANDLE_TH_ERRORS_PYBIND
}

// A copy on the library's device, since the stored value is read-only and on the host.
std::optional<at::Tensor> stored_weight(const Library& library, size_t input) {
  HANDLE_TH_ERRORS
  if (input >= library.inputs().size() || library.stored_data(input) == nullptr)
    return std::nullopt;
  const graphopt_port& port = library.inputs()[input];
  const auto rank = static_cast<size_t>(port.rank);
  at::Tensor copy = at::detail::empty_strided_cpu(
      {port.example_shape, rank}, {port.example_strides, rank}, bridge::to_torch(port.dtype));
  if (copy.nbytes() > 0)
    std::memcpy(copy.mutable_data_ptr(), library.stored_data(input), copy.nbytes());
  library.evict_stored(input, copy.nbytes());
  if (!library.is_for_gpu()) return copy;
  return without_gil([&] { return copy.to(gpu().current_device()); });
  END_HANDLE_TH_ERRORS_PYBIND
}

// Autograd aborts without a device guard, which a PyTorch that is built for CPUs lacks.
void allow_fake_cuda_tensors() {
  static const c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> guard;
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA))
    c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &guard);
}

void emulate_gpu(uintptr_t stream, py::function allocate) {
  // Never released, since the interpreter ends before gpu() does.
  const py::handle function = allocate.release();
  gpu() = {.type = c10::kCPU,
           .current_device = [] { return c10::Device(c10::kCPU); },
           // NOLINTNEXTLINE(performance-no-int-to-ptr)
           .stream = [stream](c10::Device) { return reinterpret_cast<void*>(stream); },
           .allocate =
               [function](size_t bytes, c10::Device) {
                 const py::gil_scoped_acquire gil;
                 return c10::Storage(function(bytes).cast<at::Tensor>().storage());
               }};
}

// What Python needs of a graphopt_port. It is a copy, so it may outlive the library.
struct Port {
  std::string name;
  uint32_t flags;
  int32_t of;
};

template <Ports (Library::*get)() const>
std::vector<Port> ports(const Library& library) {
  std::vector<Port> copies;
  for (const auto& port : (library.*get)()) copies.push_back({port.name, port.flags, port.of});
  return copies;
}

}  // namespace

PYBIND11_MODULE(_graphopt, module) {
  py::module_::import("torch");
  module.def("allow_fake_cuda_tensors", &allow_fake_cuda_tensors);
  module.def("emulate_gpu", &emulate_gpu);
  module.def("trim_pool", &trim_pool);
  module.def("may_overlap", &may_overlap);
  refused_error = py::exception<Refusal>(module, "Refused", PyExc_RuntimeError).release();
  const py::class_<SavedValues, std::shared_ptr<SavedValues>> saved_values(module, "SavedValues");
  py::class_<Port>(module, "Port")
      .def_readonly("name", &Port::name)
      .def_readonly("of", &Port::of)
      .def_property_readonly("is_saved",
                             [](const Port& p) { return (p.flags & GRAPHOPT_SAVED) != 0; })
      .def_property_readonly(
          "is_written",
          [](const Port& p) {
            return (p.flags & (GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD)) != 0;
          })
      .def_property_readonly("is_state", [](const Port& p) {
        return (p.flags & (GRAPHOPT_PARAMETER | GRAPHOPT_BUFFER)) != 0;
      });
  py::class_<Library, Handle>(module, "Library")
      .def(py::init(&open_library))
      .def_property_readonly("description", [](const Library& l) { return l.abi().description; })
      .def_property_readonly("inputs", &ports<&Library::inputs>)
      .def_property_readonly("outputs", &ports<&Library::outputs>)
      .def_property_readonly("tangents", &ports<&Library::tangents>)
      .def_property_readonly("gradients", &ports<&Library::gradients>)
      .def_property_readonly("held_count", &Library::held_count)
      .def_property_readonly("name", &Library::name)
      .def("entry_points", &entry_points)
      .def("open_weights_beside", &Library::open_weights_beside)
      .def("copy", [](const Library& l) { return std::make_shared<Library>(l); })
      .def("image", [](const Library& l) { return py::bytes(l.image().data(), l.image().size()); })
      .def("synchronize", &synchronize)
      .def("stored_weight", &stored_weight)
      .def("reads_in_place",
           [](const Library& l, size_t input) {
             return input < l.inputs().size() && l.reads_in_place(input);
           })
      .def("call", &call_with_autograd)
      .def("infer", &infer)
      .def("forward", &forward)
      .def("backward", &backward);
}

}  // namespace graphopt::python

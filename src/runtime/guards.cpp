#include "runtime/guards.h"

#include <algorithm>
#include <cstring>

#include "runtime/device.h"
#include "runtime/failure.h"
#include "runtime/overlap.h"

namespace graphopt::runtime {
namespace {

using std::to_string;

std::string dtype_name(DLDataType dtype) {
  const std::string bits = to_string(dtype.bits);
  switch (dtype.code) {
    case kDLInt:
      return "int" + bits;
    case kDLUInt:
      return "uint" + bits;
    case kDLFloat:
      return "float" + bits;
    case kDLBfloat:
      return "bfloat" + bits;
    case kDLComplex:
      return "complex" + bits;
    case kDLBool:
      return "bool";
    default:
      return "DLPack type " + to_string(dtype.code);
  }
}

std::string list(std::span<const i64> values) {
  std::string text;
  for (const i64 value : values) text += (text.empty() ? "" : ", ") + to_string(value);
  return "[" + text + "]";
}

std::string source_of_symbol(const Program& program, int symbol) {
  if (symbol >= program.observations.count) return "the data";
  const auto& [input, of, dim] = program.observations[symbol];
  std::string name = std::string("'") + program.inputs[input].name + "'";
  if (of == Observation::Of::Value) return name;
  if (of == Observation::Of::Offset) return "the storage offset of " + name;
  return (of == Observation::Of::Size ? "size " : "stride ") + to_string(dim) + " of " + name;
}

// A dim that the user did not name has a symbol such as s0, so each says where it came from.
std::string symbol_values(const Program& program, const Sizes& sizes) {
  std::string text;
  for (int i = 0; i < program.observations.count + sizes.stage; ++i) {
    text += std::string(i == 0 ? "" : ", ") + program.symbols[i] + " = " +
            to_string(sizes.symbols[i]) + " from " + source_of_symbol(program, i);
  }
  return text;
}

i64 offset_or_value(const PortEntry& port, const DLTensor& tensor) {
  if ((port.flags & GRAPHOPT_INTEGER) == 0)
    return static_cast<i64>(tensor.byte_offset) / (tensor.dtype.bits / 8);
  i64 value = 0;
  std::memcpy(&value, first_element(tensor), sizeof value);
  return value;
}

[[noreturn]] void refuse(const PortEntry& port, const char* role, const std::string& expected,
                         const std::string& found, const std::string& symbols = "") {
  const std::string name = *role == '\0' ? port.name : std::string(role) + "'" + port.name + "'";
  throw Failure(GRAPHOPT_BAD_ARGUMENT, name + ": expected " + expected + ", found " + found +
                                           " (it was compiled as " + port.type +
                                           (symbols.empty() ? "" : ", and here " + symbols) + ")");
}

void check_kind(const Program& program, const PortEntry& port, const DLTensor& tensor,
                const char* role) {
  const DLDataType dtype{port.tensor.dtype_code, port.tensor.dtype_bits, 1};
  const int rank = port.tensor.type.count / 2;
  const DLDeviceType place = (port.flags & GRAPHOPT_INTEGER) != 0 ? kDLCPU : program.device().type;
  if (tensor.device.device_type != place)
    refuse(port, role, place == kDLCPU ? "a CPU tensor" : "a CUDA tensor",
           tensor.device.device_type == kDLCPU
               ? "one on the CPU"
               : "one on DLPack device " + to_string(tensor.device.device_type));
  if (tensor.dtype.code != dtype.code || tensor.dtype.bits != dtype.bits ||
      tensor.dtype.lanes != 1) {
    refuse(port, role, "dtype " + dtype_name(dtype), dtype_name(tensor.dtype));
  }
  if (tensor.ndim != rank) {
    refuse(port, role, to_string(rank) + " dims",
           to_string(tensor.ndim) + ", of sizes " +
               list({tensor.shape, static_cast<size_t>(std::max(tensor.ndim, 0))}));
  }
  if (tensor.data == nullptr && (port.flags & GRAPHOPT_INTEGER) != 0)
    refuse(port, role, "an integer", "a null pointer");
}

bool can_be_staged(const PortEntry& port, const ConcreteType& expected,
                   std::span<const i64> strides) {
  const bool is_written = (port.flags & (GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD)) != 0;
  return port.takes_any_strides && std::ranges::min(strides) >= 0 &&
         !may_overlap_itself(expected.sizes, expected.strides) &&
         !(is_written && may_overlap_itself(expected.sizes, strides));
}

}  // namespace

std::string describe_type(DLDataType dtype, std::span<const i64> sizes) {
  return dtype_name(dtype) + list(sizes);
}

std::vector<i64> read_symbols(const Program& program, const DLTensor* inputs) {
  for (int i = 0; i < program.inputs.count; ++i)
    check_kind(program, program.inputs[i], inputs[i], "input ");
  std::vector<i64> observed;
  for (const auto& [input, of, dim] : program.observations) {
    if (of == Observation::Of::Size) {
      observed.push_back(inputs[input].shape[dim]);
    } else {
      observed.push_back(of == Observation::Of::Stride
                             ? stride_of(inputs[input], dim)
                             : offset_or_value(program.inputs[input], inputs[input]));
    }
  }
  std::vector<i64> symbols(program.symbols.count);
  program.bind(observed.data(), symbols.data());
  return symbols;
}

void check_symbols(const Program& program, const Sizes& sizes) {
  const int failed = program.failed_guard(sizes.symbols.data(), sizes.stage);
  if (failed < 0) return;
  throw Failure(
      sizes.stage == 0 ? GRAPHOPT_BAD_ARGUMENT : GRAPHOPT_FAILED,
      std::string(program.guards[failed]) + ", but found " + symbol_values(program, sizes));
}

bool check_tensor(const Program& program, const Sizes& sizes, const PortEntry& port,
                  const DLTensor& tensor, const char* role) {
  check_kind(program, port, tensor, role);
  const ConcreteType expected = sizes.of(port.tensor);
  const auto mismatch = [&](const std::string& wanted, const std::string& found) {
    refuse(port, role, wanted, found, symbol_values(program, sizes));
  };
  const std::span<const i64> shape(tensor.shape, expected.sizes.size());
  if (!std::ranges::equal(shape, expected.sizes))
    mismatch("sizes " + list(expected.sizes), list(shape));
  if (std::ranges::count(shape, 0) > 0) return true;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (shape[dim] == 1 || stride_of(tensor, dim) == expected.strides[dim]) continue;
    const std::vector<i64> strides = strides_of(tensor);
    if (can_be_staged(port, expected, strides)) return false;
    mismatch("strides " + list(expected.strides), list(strides));
  }
  if (port.checks_offset && offset_or_value(port, tensor) != expected.offset) {
    mismatch(((port.flags & GRAPHOPT_INTEGER) != 0 ? "the value " : "storage offset ") +
                 to_string(expected.offset),
             to_string(offset_or_value(port, tensor)));
  }
  return true;
}

void check_overlap(const Program& program, const DLTensor* inputs, unsigned written) {
  const auto is_written = [&](const PortEntry& port) { return (port.flags & written) != 0; };
  if (std::ranges::none_of(program.inputs, is_written)) return;
  struct Span {
    i64 begin;
    i64 end;
    const DLTensor* tensor;
    const PortEntry* port;
  };
  std::vector<Span> spans;
  for (int i = 0; i < program.inputs.count; ++i) {
    const auto bytes = static_cast<i64>(span_bytes(inputs[i]));
    const auto begin = reinterpret_cast<intptr_t>(first_element(inputs[i]));
    if (bytes > 0) spans.push_back({begin, begin + bytes, &inputs[i], &program.inputs[i]});
  }
  const auto may_meet = [](const Span& a, const Span& b) {
    const auto footprint = [](const Span& span, std::span<const i64> strides) {
      return Footprint{span.begin, span.tensor->dtype.bits / 8, sizes_of(*span.tensor), strides};
    };
    return may_share_bytes(footprint(a, strides_of(*a.tensor)),
                           footprint(b, strides_of(*b.tensor)));
  };
  std::ranges::sort(spans, {}, &Span::begin);
  for (auto a = spans.begin(); a != spans.end(); ++a) {
    for (auto b = a + 1; b != spans.end() && b->begin < a->end; ++b) {
      if ((!is_written(*a->port) && !is_written(*b->port)) ||
          a->port->alias_group == b->port->alias_group || !may_meet(*a, *b))
        continue;
      throw Failure(GRAPHOPT_BAD_ARGUMENT,
                    std::string("inputs '") + a->port->name + "' and '" + b->port->name +
                        "' share memory and one is written to, but they were captured apart");
    }
  }
}

}  // namespace graphopt::runtime

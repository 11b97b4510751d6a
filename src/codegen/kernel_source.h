// A kernel's code, and how kernels that differ only in their constants become one function.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "graphopt/sym.h"

namespace graphopt {

// What a kernel's source leaves open, so that one function can serve many launches.
struct KernelArguments {
  std::vector<int> buffers;
  std::vector<Sym> integers;
  std::vector<Real> reals;
};

struct KernelSource {
  std::string statements;
  KernelArguments arguments;
  Shape settings;          // an encoded CpuKernel or CudaKernel of runtime/descriptions.h
  std::string index_type;  // as the statements spell it
  // Puts around the statements whatever else the back end needs.
  std::function<std::string(const std::string&, const KernelArguments&)> enclose;

  // Equal bodies are compiled once.
  [[nodiscard]] std::string body() const {
    return enclose ? enclose(statements, arguments) : statements;
  }
};

// Statements hold their constants in the marks that these return, wherever a variable could stand
// as well. `settle_constants` then writes each as a literal or as an argument.

std::string marked_index(int64_t value);
// Follows a term: " + value", or nothing for a literal 0.
std::string marked_addend(int64_t value);
// An element of a tensor, which may need all 64 bits whatever the index type.
std::string marked_element(int64_t value);
std::string marked_real(double value);
// For text whose constants make the code faster by being known: extents, strides and divisors.
std::string specialized(std::string text);

// A constant becomes an argument only if kernels that are otherwise the same differ in it, and a
// specialized one only if very many do.
void settle_constants(std::span<KernelSource> kernels);

}  // namespace graphopt

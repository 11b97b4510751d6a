// How a GPU's blocks and threads share out a kernel's elements.
#pragma once

#include <set>

#include "codegen/kernel.h"

namespace graphopt::cuda {

inline constexpr int kTransposeTile = 32;

// What Kernel::schedule holds.
struct Grid {
  enum class Form : uint8_t {
    Flat,         // all the elements are one row, of which each block takes a span
    Transposing,  // a block takes a square of the last two axes, through shared memory
    Rows,         // a group of lanes takes a row; a block may take several, and only a span of each
    Scan,         // a group takes a row, in order
  };

  Form form = Form::Flat;
  int threads = 256;
  int lanes = 256;  // neighbouring threads that share a row
  int width = 1;    // neighbouring elements that a thread takes at once
  // A multiple of lanes * width. Unset if a group walks its whole row, however long.
  std::optional<int64_t> span;
  Sym spans = 1;       // in a row
  Sym parts = 1;       // blocks for each span
  std::set<int> kept;  // the buffers whose values stay in registers from one stage to the next

  [[nodiscard]] int groups() const { return threads / lanes; }
};

// Whether it is a scatter whose result depends on the order in which its updates land.
bool depends_on_order(const Computation& scatter);

// Fuses, and gives each kernel a Grid. A reduction that has too few results to keep the GPU busy
// is done in two kernels, with a buffer that is added here.
std::vector<Launch> schedule(LoopProgram& program, bool is_deterministic);

}  // namespace graphopt::cuda

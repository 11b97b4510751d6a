// A routine that is a list of oneDNN primitives.
#pragma once

#include <cstddef>
#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {

dnnl::memory::data_type onednn_type(DLDataType dtype);

// oneDNN recognizes a layout by its strides, even those of dims of size 1, which mean nothing.
dnnl::memory::desc describe(DLDataType dtype, const dnnl::memory::dims& sizes,
                            dnnl::memory::dims strides);

// Holds descriptions only. Memory objects are made per run, so that runs share nothing mutable.
class Primitives final : public Routine {
 public:
  struct Buffer {
    dnnl::memory::desc layout;
    std::optional<size_t> operand;
    ScratchArray<std::byte> temporary;  // if it is no operand
  };
  using Arguments = std::vector<std::pair<int, Buffer>>;

  static const dnnl::engine& engine();
  // Every primitive must be made with these.
  static dnnl::primitive_attr attributes();
  static bool is_optimized(const dnnl::primitive_desc_base& primitive);

  Buffer temporary(const dnnl::memory::desc& layout);
  void append(const dnnl::primitive_desc_base& primitive, Arguments arguments);
  void append_reorder(const Buffer& from, const Buffer& to);

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }
  void run(void* const* data, std::byte* scratch) const override;

 private:
  struct Step {
    dnnl::primitive primitive;
    Arguments arguments;
  };

  std::vector<Step> steps_;
  ScratchLayout scratch_;
};

}  // namespace graphopt::runtime

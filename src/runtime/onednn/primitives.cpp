#include "runtime/onednn/primitives.h"

#include <string_view>
#include <unordered_map>

#include "runtime/isa.h"
#include "runtime/onednn/onednn.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {

namespace {

bool has_instructions(DLDataType dtype, dnnl::cpu_isa for_bf16) {
  if (dtype.bits != 16 || best_isa() != Isa::Avx512Bf16) return false;
  // An instruction set's value includes the bits of all that it extends.
  const auto wanted =
      static_cast<unsigned>(is_bf16(dtype) ? for_bf16 : dnnl::cpu_isa::avx512_core_amx_fp16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

}  // namespace

bool has_half_instructions(DLDataType dtype) {
  return has_instructions(dtype, dnnl::cpu_isa::avx512_core_bf16);
}

bool has_matrix_instructions(DLDataType dtype) {
  return has_instructions(dtype, dnnl::cpu_isa::avx512_core_amx);
}

dnnl::memory::data_type onednn_type(DLDataType dtype) {
  using enum dnnl::memory::data_type;
  if (is_bf16(dtype)) return bf16;
  if (is_f16(dtype)) return f16;
  return is_f32(dtype) ? f32 : undef;
}

dnnl::memory::desc describe(DLDataType dtype, const dnnl::memory::dims& sizes,
                            dnnl::memory::dims strides) {
  int64_t extent = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) strides[dim] = extent;
    extent = std::max(extent, sizes[dim] * strides[dim]);
  }
  return {sizes, onednn_type(dtype), strides, /*allow_empty=*/true};
}

const dnnl::engine& Primitives::engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

dnnl::primitive_attr Primitives::attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_deterministic(true);
  return attributes;
}

bool Primitives::is_optimized(const dnnl::primitive_desc_base& primitive) {
  return primitive && std::string_view(primitive.impl_info_str()).find("ref") == std::string::npos;
}

Primitives::Buffer Primitives::temporary(const dnnl::memory::desc& layout) {
  return {layout, std::nullopt,
          scratch_.reserve<std::byte>(static_cast<int64_t>(layout.get_size()))};
}

void Primitives::append(const dnnl::primitive_desc_base& primitive, Arguments arguments) {
  arguments.emplace_back(DNNL_ARG_SCRATCHPAD, temporary(primitive.scratchpad_desc()));
  steps_.push_back({dnnl::primitive(primitive.get()), std::move(arguments)});
}

void Primitives::append_reorder(const Buffer& from, const Buffer& to) {
  append(dnnl::reorder::primitive_desc(engine(), from.layout, engine(), to.layout, attributes()),
         {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
}

void Primitives::run(void* const* data, std::byte* scratch) const {
  dnnl::stream stream(engine());
  for (const Step& step : steps_) {
    std::unordered_map<int, dnnl::memory> memories;
    for (const auto& [role, buffer] : step.arguments) {
      void* address = buffer.operand ? data[*buffer.operand] : buffer.temporary.in(scratch);
      memories.emplace(role, dnnl::memory(buffer.layout, engine(), address));
    }
    step.primitive.execute(stream, memories);
  }
  stream.wait();
}

}  // namespace graphopt::runtime

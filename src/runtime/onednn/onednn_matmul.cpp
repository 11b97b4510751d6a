#include <algorithm>

#include "runtime/onednn/onednn.h"
#include "runtime/onednn/primitives.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

// Whether each matrix is row- or column-major, with no element repeated.
bool is_plain(const Operand& operand) {
  const size_t row = operand.sizes.size() - 2;
  const auto is_major = [&](size_t outer, size_t inner) {
    return operand.strides[inner] == 1 && operand.strides[outer] >= operand.sizes[inner];
  };
  return (is_major(row, row + 1) || is_major(row + 1, row)) &&
         std::ranges::count(operand.strides, 0) == 0;
}

// Whether the addend is one contiguous row, repeated.
bool is_bias(const Operand& addend) {
  return addend.strides.back() == 1 &&
         std::ranges::count(addend.strides, 0) == std::ssize(addend.strides) - 1;
}

RoutinePointer try_in_one_type(const Routines::Matmul& matmul) {
  const auto buffer = [](const Operand& operand) {
    return Primitives::Buffer{describe(operand.dtype, operand.sizes, operand.strides),
                              operand.slot};
  };
  for (const Operand* operand : {&matmul.a, &matmul.b, &matmul.out}) {
    if (is_empty(*operand) || !is_plain(*operand) || !buffer(*operand).layout) return nullptr;
  }
  Primitives::Arguments arguments{{DNNL_ARG_SRC, buffer(matmul.a)},
                                  {DNNL_ARG_WEIGHTS, buffer(matmul.b)},
                                  {DNNL_ARG_DST, buffer(matmul.out)}};

  auto routine = std::make_unique<Primitives>();
  dnnl::primitive_attr attributes = Primitives::attributes();
  dnnl::memory::desc bias;
  if (const Operand& addend = matmul.addend; addend.present && !is_bias(addend)) {
    if (!is_plain(addend) || addend.dtype.bits != matmul.out.dtype.bits) return nullptr;
    routine->append_reorder(buffer(addend), buffer(matmul.out));
    dnnl::post_ops accumulation;
    accumulation.append_sum();
    attributes.set_post_ops(accumulation);
  } else if (addend.present) {
    dnnl::memory::dims sizes(addend.sizes.size(), 1);
    sizes.back() = addend.sizes.back();
    bias = describe(addend.dtype, sizes, addend.strides);
    arguments.emplace_back(DNNL_ARG_BIAS, Primitives::Buffer{bias, addend.slot});
  }

  const dnnl::matmul::primitive_desc product(
      Primitives::engine(), buffer(matmul.a).layout, buffer(matmul.b).layout, bias,
      buffer(matmul.out).layout, attributes, /*allow_empty=*/true);
  if (!Primitives::is_optimized(product)) return nullptr;
  routine->append(product, std::move(arguments));
  return routine;
}

}  // namespace

RoutinePointer try_onednn_matmul(const Routines::Matmul& matmul, int threads) {
  if (!multiplies_bf16(matmul)) return try_in_one_type(matmul);
  Routines::Matmul narrow = matmul;
  return convert_operands(
      {.reads = {&narrow.a, &narrow.b}, .type = kBf16, .untouched = {&narrow.addend, &narrow.out}},
      threads, [&] { return try_in_one_type(narrow); });
}

}  // namespace graphopt::runtime

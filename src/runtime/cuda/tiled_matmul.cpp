// The product for which cuBLASLt has no algorithm.
#include <climits>

#include "runtime/cuda/context.h"
#include "runtime/cuda/floats.h"
#include "runtime/cuda/matmul.h"
#include "runtime/cuda/tiles.h"

namespace graphopt::runtime::cuda {
namespace {

struct Matrices {
  void* data;
  Float type;
  i64 strides[3];  // of the batch, the rows and the columns

  [[nodiscard]] __device__ __forceinline__ i64 at(i64 number, i64 row, i64 column) const {
    return (number * strides[0]) + (row * strides[1]) + (column * strides[2]);
  }
};

struct TiledCall {
  Matrices a, b_transposed, addend, out;
  i64 rows, columns;
  int terms;
};

// One of the matrices from some row on, with zeros around it.
template <class T>
struct Rows {
  const Matrices& matrices;
  i64 number, first, end;
  int columns;

  __device__ __forceinline__ T operator()(int row, int column) const {
    if (first + row >= end || column >= columns) return 0;
    return read<T>(matrices.type, matrices.data, matrices.at(number, first + row, column));
  }
};

template <class T>
__global__ void __launch_bounds__(kTileThreads, 1) multiply_tiles(const TiledCall call) {
  __shared__ Stage<T> stage;
  const i64 across = (call.columns + kTile - 1) / kTile;
  const i64 down = (call.rows + kTile - 1) / kTile;
  const i64 number = blockIdx.x / across / down;
  const i64 top = blockIdx.x / across % down * kTile;
  const i64 left = blockIdx.x % across * kTile;
  const Tile<T> tile =
      row_products(stage, Rows<T>{call.a, number, top, call.rows, call.terms},
                   Rows<T>{call.b_transposed, number, left, call.columns, call.terms});
  for_each_own([&](int i, int j) {
    const i64 row = top + own_row(i);
    const i64 column = left + own_column(j);
    if (row >= call.rows || column >= call.columns) return;
    T sum = tile.at[i][j];
    if (call.addend.data != nullptr)
      sum += read<T>(call.addend.type, call.addend.data, call.addend.at(number, row, column));
    write(call.out.type, call.out.data, call.out.at(number, row, column), sum);
  });
}

Matrices matrices_of(const Operand& operand, void* const* data) {
  if (!operand.present) return {};
  const auto last = operand.strides.rbegin();
  return {operand.in(data),
          float_of(operand.dtype),
          {operand.strides.size() == 3 ? last[2] : 0, last[1], last[0]}};
}

class TiledProduct final : public Routine {
 public:
  explicit TiledProduct(Routines::Matmul matmul) : matmul_(std::move(matmul)) {
    if (matmul_.a.sizes.back() > INT_MAX - kTile)
      throw std::length_error("a product has too many terms");
  }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const auto& [a, b, addend, out, allows_tf32] = matmul_;
    TiledCall call{matrices_of(a, data),
                   matrices_of(b, data),
                   matrices_of(addend, data),
                   matrices_of(out, data),
                   out.sizes.rbegin()[1],
                   out.sizes.back(),
                   static_cast<int>(a.sizes.back())};
    std::swap(call.b_transposed.strides[1], call.b_transposed.strides[2]);
    const i64 batch = out.sizes.size() == 3 ? out.sizes[0] : 1;
    launch(call.out.type == Float::F64 ? multiply_tiles<f64> : multiply_tiles<f32>,
           batch * ceil_div(call.rows, kTile) * ceil_div(call.columns, kTile), kTileThreads, call);
  }

 private:
  Routines::Matmul matmul_;
};

}  // namespace

RoutinePointer make_tiled_product(const Routines::Matmul& matmul) {
  return std::make_unique<TiledProduct>(matmul);
}

}  // namespace graphopt::runtime::cuda

// Plain loops, behind the checks that NVIDIA documents.
#include <cublasLt.h>

#include <algorithm>
#include <array>

#include "elements.h"
#include "stream.h"

namespace {

using Layout = cublasLtMatrixLayoutOpaque_t;
using emulation::get;
using emulation::is_aligned;

constexpr size_t kWorkspace = 1000;

cublasStatus_t set(int64_t& attribute, const void* value, size_t bytes, bool is_wide) {
  if (bytes != (is_wide ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
  attribute = 0;
  memcpy(&attribute, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// op(matrix), which is column-major.
struct Matrix {
  Layout layout;
  bool is_transposed = false;

  [[nodiscard]] int64_t rows() const { return is_transposed ? layout.columns : layout.rows; }
  [[nodiscard]] int64_t columns() const { return is_transposed ? layout.rows : layout.columns; }
  [[nodiscard]] int64_t batch() const {
    return layout.attributes[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT];
  }
  [[nodiscard]] int64_t at(int64_t number, int64_t row, int64_t column) const {
    if (is_transposed) std::swap(row, column);
    return (number * layout.attributes[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]) + row +
           (column * layout.leading_dimension);
  }
};

struct Product {
  cublasLtMatmulDescOpaque_t operation;
  Matrix a, b, c, d;

  Product(cublasLtMatmulDesc_t given, Layout* left, Layout* right, Layout* addend, Layout* out)
      : operation(*given),
        a{*left, given->attributes[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T},
        b{*right, given->attributes[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T},
        c{*addend},
        d{*out} {}

  [[nodiscard]] const void* bias() const {
    if (operation.attributes[CUBLASLT_MATMUL_DESC_EPILOGUE] != CUBLASLT_EPILOGUE_BIAS)
      return nullptr;
    return __builtin_bit_cast(const void*, operation.attributes[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
  }

  [[nodiscard]] bool is_valid() const {
    const bool is_double = d.layout.type == CUDA_R_64F;
    return std::ranges::all_of(std::array{a, b, c, d},
                               [&](const Matrix& matrix) {
                                 const Layout& own = matrix.layout;
                                 return own.rows > 0 && own.columns > 0 &&
                                        own.leading_dimension >= own.rows &&
                                        matrix.batch() == d.batch();
                               }) &&
           a.layout.type == b.layout.type && c.layout.type == d.layout.type &&
           (d.layout.type == a.layout.type ||
            (d.layout.type == CUDA_R_32F && a.layout.type < CUDA_R_32F)) &&
           a.rows() == d.rows() && b.columns() == d.columns() && a.columns() == b.rows() &&
           c.rows() == d.rows() && c.columns() == d.columns() &&
           (operation.compute_type == CUBLAS_COMPUTE_64F) == is_double &&
           operation.scale_type == (is_double ? CUDA_R_64F : CUDA_R_32F);
  }

  void compute(double alpha, double beta, const std::array<const void*, 3>& read, void* out) const {
    const int type = d.layout.type;
    for (int64_t n = 0; n < d.batch(); ++n) {
      for (int64_t column = 0; column < d.columns(); ++column) {
        for (int64_t row = 0; row < d.rows(); ++row) {
          double sum = 0;
          for (int64_t k = 0; k < a.columns(); ++k)
            sum += get(a.layout.type, read[0], a.at(n, row, k)) *
                   get(b.layout.type, read[1], b.at(n, k, column));
          sum *= alpha;
          if (beta != 0) sum += beta * get(type, read[2], c.at(n, row, column));
          if (bias() != nullptr) sum += get(type, bias(), row);
          emulation::put(type, out, d.at(n, row, column), sum);
        }
      }
    }
  }
};

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return std::array{"success", "invalid value", "not supported", "execution failed"}.at(status);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return cudaMalloc(reinterpret_cast<void**>(handle), 1) == cudaSuccess
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasLtMatrixLayoutInit(Layout* layout, cudaDataType_t type, uint64_t rows,
                                        uint64_t columns, int64_t leading_dimension) {
  *layout = {
      type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading_dimension, {1, 0}};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(Layout* layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t bytes) {
  return set(layout->attributes[which], value, bytes,
             which == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
}

cublasStatus_t cublasLtMatmulDescInit(cublasLtMatmulDesc_t operation,
                                      cublasComputeType_t compute_type, cudaDataType_t scale_type) {
  *operation = {compute_type, scale_type, {}};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
  return set(operation->attributes[which], value, bytes,
             which == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
}

cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtMatmulPreference_t preference) {
  *preference = {{256, 256, 256, 256, 7, 0}};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, size_t bytes) {
  return set(preference->attributes[which], value, bytes,
             which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// The algorithm relies on all the alignment that it was promised. Doubles get no epilogue, so that
// the way around a missing one is tested.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t operation, Layout* a, Layout* b,
                                              Layout* c, Layout* d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
  const Product product(operation, a, b, c, d);
  *count = 0;
  if (!product.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
  if (product.bias() != nullptr && d->type == CUDA_R_64F) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (product.d.batch() > 65535 || emulation::number("cuBLASLt has no algorithms") != 0)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const int64_t* promised = preference->attributes;
  const auto bias = reinterpret_cast<intptr_t>(product.bias()) | 256;
  const size_t workspace =
      std::min<size_t>(kWorkspace, promised[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]);
  *found = {{{promised[0], promised[1], promised[2], promised[3], bias & -bias}, workspace},
            workspace,
            CUBLAS_STATUS_SUCCESS};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, Layout* a_layout, const void* b,
                              Layout* b_layout, const void* beta, const void* c, Layout* c_layout,
                              void* d, Layout* d_layout, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Product product(operation, a_layout, b_layout, c_layout, d_layout);
  const std::array<const void*, 5> addresses = {a, b, c, d, product.bias()};
  if (!product.is_valid() || workspace_bytes < algorithm->workspace_bytes ||
      !is_aligned(workspace, 256) ||
      !std::ranges::equal(addresses, algorithm->alignments, is_aligned))
    return CUBLAS_STATUS_INVALID_VALUE;
  const auto work = [=, alpha = get(operation->scale_type, alpha, 0),
                     beta = get(operation->scale_type, beta, 0)] {
    std::fill_n(static_cast<char*>(workspace), workspace_bytes, -1);
    product.compute(alpha, beta, {a, b, c}, d);
  };
  return emulation::enqueue(stream, work) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

// Products through cuBLASLt. Its matrices are column-major, which makes a row-major one its own
// transpose; so it is asked for out' = b' a'.
#include "runtime/cuda/matmul.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "runtime/cuda/copy.h"
#include "runtime/cuda/floats.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

// What NVIDIA recommends for Hopper, and more than for any earlier GPU.
constexpr uint64_t kMostWorkspace = 32 << 20;
// Its kernels number the matrices of a batch in a dim of their grid that holds no more.
constexpr i64 kLargestBatch = 65535;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt failed: ") + cublasLtGetStatusString(status));
}

// Threads and streams may share it.
struct Handle {
  Handle() { check(cublasLtCreate(&value)); }
  cublasLtHandle_t value = nullptr;
};

cudaDataType_t data_type(Float type) {
  return std::array{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F}[static_cast<size_t>(type)];
}

// The distance between a matrix's lines, if each is contiguous along `dim` and none overlap.
std::optional<i64> leading_dimension(const Operand& matrix, size_t dim) {
  const size_t other = (2 * matrix.sizes.size()) - 3 - dim;
  const i64 length = matrix.sizes[dim];
  if (length > 1 && matrix.strides[dim] != 1) return std::nullopt;
  if (matrix.sizes[other] == 1) return length;
  return matrix.strides[other] >= length ? std::optional(matrix.strides[other]) : std::nullopt;
}

bool has_rows(const Operand& matrix) {
  return leading_dimension(matrix, matrix.sizes.size() - 1).has_value();
}

// An operand's layout for cuBLASLt. An operand whose strides it cannot express is first copied.
class Matrix {
 public:
  Matrix(Operand operand, Scratch& scratch) {
    const size_t columns = operand.sizes.size() - 1;
    if (!has_rows(operand) && !leading_dimension(operand, columns - 1)) {
      const Dims dense = row_major_strides(operand.sizes);
      copy_.emplace(operand.dtype, operand.sizes, operand.strides, dense);
      offset_ = scratch.reserve(count_of(operand.sizes) * operand.dtype.bits / 8);
      operand.strides = dense;
    }
    operation = has_rows(operand) ? CUBLAS_OP_N : CUBLAS_OP_T;
    const size_t along = has_rows(operand) ? columns : columns - 1;
    const size_t across = has_rows(operand) ? columns - 1 : columns;
    check(cublasLtMatrixLayoutInit(&layout_, data_type(float_of(operand.dtype)),
                                   operand.sizes[along], operand.sizes[across],
                                   leading_dimension(operand, along).value()));
    if (operand.sizes.size() < 3 || operand.sizes[0] == 1) return;
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(operand.sizes[0]));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.strides[0]);
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() = default;

  cublasOperation_t operation;

  [[nodiscard]] cublasLtMatrixLayout_t layout() const { return &layout_; }

  const void* prepared(const void* data, std::byte* scratch) const {
    if (!copy_) return data;
    copy_->assign(data, Scratch::at(scratch, offset_));
    return Scratch::at(scratch, offset_);
  }

 private:
  template <class T>
  void set(cublasLtMatrixLayoutAttribute_t attribute, T value) {
    check(cublasLtMatrixLayoutSetAttribute(&layout_, attribute, &value, sizeof value));
  }

  mutable cublasLtMatrixLayoutOpaque_t layout_{};  // only read, but never taken as const
  std::optional<StridedCopy> copy_;
  size_t offset_ = 0;
};

template <class Matmul>
auto operands(Matmul& matmul) {
  return std::array{&matmul.a, &matmul.b, &matmul.addend, &matmul.out};
}

StridedCopy addend_into_out(const Routines::Matmul& matmul) {
  const Operand& out = matmul.out;
  return {out.dtype, out.sizes, (matmul.addend.present ? matmul.addend : out).strides, out.strides};
}

// With nothing to sum over, or nothing to write.
class EmptyProduct final : public Routine {
 public:
  explicit EmptyProduct(const Routines::Matmul& matmul)
      : matmul_(matmul), copy_(addend_into_out(matmul)) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    copy_.assign(matmul_.addend.in(data), matmul_.out.in(data));
  }

 private:
  Routines::Matmul matmul_;
  StridedCopy copy_;
};

class Product final : public Routine {
  // How the addend gets in: through the epilogue, as the matrix C, or as what `out` starts with.
  enum class Adding : uint8_t { Nothing, Bias, Matrix, Copy };
  using Algorithm = std::optional<cublasLtMatmulHeuristicResult_t>;

 public:
  Product(const Routines::Matmul& matmul, DLDevice device)
      : matmul_(matmul),
        handle_(per_gpu<Handle>(device.device_id).value),
        type_(float_of(matmul.a.dtype)),
        a_(matmul.a, scratch_),
        b_(matmul.b, scratch_),
        out_(matmul.out, scratch_),
        copy_(addend_into_out(matmul)),
        adding_(way_to_add(matmul.addend, matmul.out)) {
    const uint32_t element_bytes = matmul.a.dtype.bits / 8;
    const bool is_aligned = std::ranges::all_of(operands(matmul), [](const Operand* operand) {
      return !operand->present || operand->is_aligned;
    });
    wide_ = find(kWideAlignment);
    if (!wide_ && adding_ == Adding::Bias) {
      adding_ = Adding::Copy;
      wide_ = find(kWideAlignment);
    }
    if (!is_aligned) any_ = find(element_bytes);
    if (!wide_ || (!is_aligned && !any_)) tiled_ = make_tiled_product(matmul);
    workspace_bytes_ = std::max(wide_ ? wide_->workspaceSize : 0, any_ ? any_->workspaceSize : 0);
    workspace_ = scratch_.reserve(workspace_bytes_);
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    const void* addend = matmul_.addend.in(data);
    void* out = matmul_.out.in(data);
    const void* a = a_.prepared(matmul_.a.in(data), scratch);
    const void* b = b_.prepared(matmul_.b.in(data), scratch);
    const void* c = adding_ == Adding::Matrix ? addend : out;
    const void* bias = adding_ == Adding::Bias ? addend : nullptr;
    const bool is_wide =
        std::ranges::all_of(std::array<const void*, 5>{a, b, c, bias, out}, is_wide_aligned);
    const Algorithm& algorithm = is_wide ? wide_ : any_;
    if (!algorithm) return tiled_->run(data, scratch);
    if (adding_ == Adding::Copy) copy_.assign(addend, out);
    cublasLtMatmulDescOpaque_t operation;
    describe(operation, bias);
    check(cublasLtMatmul(handle_, &operation, factor(type_, true), b, b_.layout(), a, a_.layout(),
                         factor(type_, adding_ >= Adding::Matrix), c, out_.layout(), out,
                         out_.layout(), &algorithm->algo,
                         workspace_bytes_ > 0 ? Scratch::at(scratch, workspace_) : nullptr,
                         workspace_bytes_, stream()));
  }

 private:
  static Adding way_to_add(const Operand& addend, const Operand& out) {
    if (!addend.present) return Adding::Nothing;
    if (addend.strides == out.strides) return Adding::Matrix;
    return addend.strides == Dims{0, 1} ? Adding::Bias : Adding::Copy;
  }

  void describe(cublasLtMatmulDescOpaque_t& operation, const void* bias) const {
    const bool is_double = type_ == Float::F64;
    const cublasComputeType_t single = type_ == Float::F32 && matmul_.allows_tf32
                                           ? CUBLAS_COMPUTE_32F_FAST_TF32
                                           : CUBLAS_COMPUTE_32F;
    check(cublasLtMatmulDescInit(&operation, is_double ? CUBLAS_COMPUTE_64F : single,
                                 is_double ? CUDA_R_64F : CUDA_R_32F));
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      check(cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<void*>(&value),
                                           sizeof value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, static_cast<int32_t>(b_.operation));
    set(CUBLASLT_MATMUL_DESC_TRANSB, static_cast<int32_t>(a_.operation));
    if (adding_ != Adding::Bias) return;
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, static_cast<uint32_t>(CUBLASLT_EPILOGUE_BIAS));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  // The addresses are known only later, so there is one algorithm for aligned ones and one for any.
  [[nodiscard]] Algorithm find(uint32_t alignment) const {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
    // The other schemes round the parts of a long sum to half precision.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        static_cast<uint32_t>(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      set(attribute, alignment);
    // The search takes the bias's alignment from its address, which it does not follow.
    alignas(2 * kWideAlignment) static constexpr char kAddresses[2 * kWideAlignment] = {};
    cublasLtMatmulDescOpaque_t operation;
    describe(operation, kAddresses + alignment);
    cublasLtMatmulHeuristicResult_t found{};
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, &operation, b_.layout(), a_.layout(), out_.layout(),
                                       out_.layout(), &preference, 1, &found, &count);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE)
      check(status);
    return count > 0 && found.state == CUBLAS_STATUS_SUCCESS ? Algorithm(found) : std::nullopt;
  }

  Routines::Matmul matmul_;
  cublasLtHandle_t handle_;
  Float type_;
  Scratch scratch_;
  Matrix a_, b_, out_;
  StridedCopy copy_;
  Adding adding_;
  Algorithm wide_, any_;
  RoutinePointer tiled_;  // in the place of one that is missing
  size_t workspace_bytes_ = 0;
  size_t workspace_ = 0;
};

// Multiplies a large batch piece by piece.
class BatchInPieces final : public Routine {
 public:
  BatchInPieces(const Routines::Matmul& matmul, DLDevice device)
      : matmul_(matmul), whole_(piece(kPiece, device)) {
    if (batch() % kPiece != 0) last_ = piece(batch() % kPiece, device);
  }

  [[nodiscard]] size_t scratch_bytes() const override {
    return std::max(whole_->scratch_bytes(), last_ ? last_->scratch_bytes() : 0);
  }

  void run(void* const* data, std::byte* scratch) const override {
    for (i64 first = 0; first < batch(); first += kPiece) {
      std::array<void*, 4> moved{};
      for (size_t slot = 0; const Operand* operand : operands(matmul_)) {
        if (operand->present)
          moved[slot] =
              operand->in<char>(data) + (first * operand->strides[0] * operand->dtype.bits / 8);
        ++slot;
      }
      (first + kPiece <= batch() ? whole_ : last_)->run(moved.data(), scratch);
    }
  }

 private:
  // Each piece is as aligned as the first.
  static constexpr i64 kPiece = kLargestBatch / kWideAlignment * kWideAlignment;

  [[nodiscard]] i64 batch() const { return matmul_.out.sizes[0]; }

  [[nodiscard]] RoutinePointer piece(i64 count, DLDevice device) const {
    Routines::Matmul part = matmul_;
    for (size_t slot = 0; Operand* operand : operands(part)) {
      operand->slot = slot++;
      if (operand->present) operand->sizes[0] = count;
    }
    return make_product(part, device);
  }

  Routines::Matmul matmul_;
  RoutinePointer whole_, last_;
};

}  // namespace

RoutinePointer make_product(Routines::Matmul matmul, DLDevice device) {
  if (count_of(matmul.a.sizes) == 0 || count_of(matmul.b.sizes) == 0)
    return std::make_unique<EmptyProduct>(matmul);
  if (matmul.out.sizes.size() == 3 && matmul.out.sizes[0] > kLargestBatch)
    return std::make_unique<BatchInPieces>(matmul, device);
  if (!has_rows(matmul.out)) {
    std::swap(matmul.a, matmul.b);
    for (Operand* operand : operands(matmul)) {
      if (!operand->present) continue;
      std::swap(operand->sizes.rbegin()[0], operand->sizes.rbegin()[1]);
      std::swap(operand->strides.rbegin()[0], operand->strides.rbegin()[1]);
    }
  }
  return std::make_unique<Product>(matmul, device);
}

}  // namespace cuda

RoutinePointer make_cuda_matmul(const RoutineSpec& spec) {
  return cuda::make_product(spec.read<Routines::Matmul>(), spec.device);
}

}  // namespace graphopt::runtime

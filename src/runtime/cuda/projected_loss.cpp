// A projection and its cross entropy. For some rows at a time, a product writes the logits, a
// kernel turns them into their gradients where they lie, and further products take those on.
#include <algorithm>
#include <vector>

#include "runtime/cuda/copy.h"
#include "runtime/cuda/floats.h"
#include "runtime/cuda/matmul.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

// Of logits at a time. With fewer, adding to the weight's gradient again and again would show.
constexpr i64 kMostLogitBytes = i64{512} << 20;
// On one row. The rows in flight then fit the L2 cache, in which the second pass finds them.
constexpr int kThreads = 1024;
constexpr int kWarp = 32;

struct LossCall {
  void* logits;
  const i64* targets;
  const void* row_weights;
  void* losses;
  void* ones;  // by which a product sums the columns
  i64 classes;
  bool wants_gradients;
  LaunchContext context;
};

// The sum of exp(logit - peak) over some logits.
template <class T>
struct Mass {
  T peak = -T(INFINITY);
  T sum = 0;

  __device__ __forceinline__ T shift() const { return peak == -T(INFINITY) ? T{0} : peak; }
  __device__ __forceinline__ void raise_to(T other) {
    const T before = peak;
    peak = fmax(peak, other);
    sum *= exp(before - shift());
  }
};

template <class T>
GRAPHOPT_DEVICE Mass<T> across_warp(Mass<T> mass) {
  T peak = mass.peak;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    peak = fmax(peak, __shfl_xor_sync(kWholeWarp, peak, distance));
  mass.raise_to(peak);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    mass.sum += __shfl_xor_sync(kWholeWarp, mass.sum, distance);
  return mass;
}

template <class T>
GRAPHOPT_DEVICE Mass<T> across_block(Mass<T> mass) {
  static_assert(kThreads == kWarp * kWarp);
  __shared__ T peaks[kWarp];
  __shared__ T sums[kWarp];
  mass = across_warp(mass);
  if (threadIdx.x % kWarp == 0) {
    peaks[threadIdx.x / kWarp] = mass.peak;
    sums[threadIdx.x / kWarp] = mass.sum;
  }
  __syncthreads();
  return across_warp(Mass<T>{peaks[threadIdx.x % kWarp], sums[threadIdx.x % kWarp]});
}

// A thread takes V neighbouring logits at once, which are stored as Bits.
template <Float kType, class Bits, int V>
__global__ void __launch_bounds__(kThreads, kType == Float::F64 ? 1 : 2)
    take_losses(const LossCall call) {
  using T = std::conditional_t<kType == Float::F64, f64, f32>;
  struct alignas(sizeof(Bits) * V) Pack {
    Bits at[V];
  };
  const i64 row = blockIdx.x;
  const i64 packs = call.classes / V;
  Pack* logits = static_cast<Pack*>(call.logits) + (row * packs);
  const i64 target = call.targets[row];
  const bool is_valid = static_cast<u64>(target) < static_cast<u64>(call.classes);
  if (!is_valid && threadIdx.x == 0) report(call.context, 0, true, target, call.classes);
  // The barrier below comes between this read and the writes.
  const T picked = read<T>(kType, logits, is_valid ? target : 0);

  Mass<T> mass;
  for (i64 at = threadIdx.x; at < packs; at += kThreads) {
    const Pack pack = logits[at];
    T peak = read<T>(kType, pack.at, 0);
#pragma unroll
    for (int lane = 1; lane < V; ++lane) peak = fmax(peak, read<T>(kType, pack.at, lane));
    mass.raise_to(peak);
#pragma unroll
    for (int lane = 0; lane < V; ++lane)
      mass.sum += exp(read<T>(kType, pack.at, lane) - mass.shift());
  }
  mass = across_block(mass);
  if (threadIdx.x == 0) {
    static_cast<T*>(call.losses)[row] = log(mass.sum) - (picked - mass.peak);
    write(kType, call.ones, row, T{1});
  }
  if (!call.wants_gradients) return;

  const T weight = static_cast<const T*>(call.row_weights)[row];
  const T factor = weight / mass.sum;
  for (i64 at = threadIdx.x; at < packs; at += kThreads) {
    Pack pack = logits[at];
    const int hot = target / V == at ? static_cast<int>(target % V) : -1;
#pragma unroll
    for (int lane = 0; lane < V; ++lane) {
      const T share = exp(read<T>(kType, pack.at, lane) - mass.peak) * factor;
      write(kType, pack.at, lane, lane == hot ? share - weight : share);
    }
    logits[at] = pack;
  }
}

using LossKernel = void (*)(LossCall);

template <Float kType, class Bits>
LossKernel kernel_for(i64 classes) {
  constexpr int kWide = kWideAlignment / sizeof(Bits);
  return classes % kWide == 0 ? take_losses<kType, Bits, kWide> : take_losses<kType, Bits, 1>;
}

LossKernel kernel_for(Float type, i64 classes) {
  if (type == Float::BF16) return kernel_for<Float::BF16, u16>(classes);
  return type == Float::F32 ? kernel_for<Float::F32, f32>(classes)
                            : kernel_for<Float::F64, f64>(classes);
}

Operand transposed(const Operand& matrix) {
  return matrix.viewed({matrix.sizes[1], matrix.sizes[0]}, {matrix.strides[1], matrix.strides[0]});
}

class ProjectedLoss final : public Routine {
  // The products for some number of rows.
  struct Products {
    RoutinePointer project;
    std::vector<RoutinePointer> differentiate;
  };

 public:
  explicit ProjectedLoss(const RoutineSpec& spec)
      : loss_(spec.read<Routines::ProjectedLoss>()),
        logits_slot_(spec.description.tensors.size()),
        ones_slot_(logits_slot_ + 1),
        context_(context_for_checks(spec, kMessages)),
        kernel_(kernel_for(float_of(loss_.input.dtype), classes())) {
    if (rows() == 0) return;
    if (classes() == 0) throw std::invalid_argument("a loss needs a class");
    const i64 bytes = loss_.input.dtype.bits / 8;
    const i64 pieces = ceil_div(rows(), std::max<i64>(kMostLogitBytes / (classes() * bytes), 1));
    piece_ = std::min(round_up(ceil_div(rows(), pieces), kWideAlignment), rows());
    for (i64 first = 0; first < rows(); first += piece_)
      products_.push_back(make_products(std::min(piece_, rows() - first), first > 0, spec.device));
    logits_ = scratch_.reserve(piece_ * classes() * bytes);
    ones_ = scratch_.reserve(piece_ * bytes);
    for_products_ = scratch_.reserve(products_bytes_);
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    for (const Operand* sum : {&loss_.grad_projection, &loss_.grad_bias}) {
      if (rows() == 0 && sum->present)
        StridedCopy(sum->dtype, sum->sizes, sum->strides, sum->strides)
            .assign(nullptr, sum->in(data));
    }
    auto* for_products = static_cast<std::byte*>(Scratch::at(scratch, for_products_));
    std::vector<void*> at(data, data + logits_slot_);
    at.insert(at.end(), {Scratch::at(scratch, logits_), Scratch::at(scratch, ones_)});
    for (i64 first = 0; const Products& products : products_) {
      for (const Operand* by_row :
           {&loss_.input, &loss_.target, &loss_.row_weights, &loss_.losses, &loss_.grad_input}) {
        if (by_row->present)
          at[by_row->slot] =
              by_row->in<char>(data) + (first * by_row->strides[0] * by_row->dtype.bits / 8);
      }
      products.project->run(at.data(), for_products);
      launch(kernel_, std::min(piece_, rows() - first), kThreads,
             {at[logits_slot_], loss_.target.in<i64>(at.data()), loss_.row_weights.in(at.data()),
              loss_.losses.in(at.data()), at[ones_slot_], classes(),
              !products.differentiate.empty(), context_});
      for (const RoutinePointer& product : products.differentiate)
        product->run(at.data(), for_products);
      first += piece_;
    }
  }

 private:
  static constexpr const char* kMessages[] = {"a loss's target"};

  [[nodiscard]] i64 rows() const { return loss_.input.sizes[0]; }
  [[nodiscard]] i64 classes() const { return loss_.projection.sizes[1]; }

  // With `adds`, they add to the gradients that earlier rows have left.
  Products make_products(i64 count, bool adds, DLDevice device) {
    const auto some_rows = [&](const Operand& matrix) {
      return matrix.viewed({count, matrix.sizes[1]}, matrix.strides);
    };
    const auto product = [&](const Operand& a, const Operand& b, const Operand& addend,
                             const Operand& out) {
      RoutinePointer routine = make_product({a, b, addend, out, loss_.allows_tf32}, device);
      products_bytes_ = std::max(products_bytes_, routine->scratch_bytes());
      return routine;
    };
    const Operand input = some_rows(loss_.input);
    const Operand logits{true,         input.dtype, {count, classes()}, {classes(), 1}, false,
                         logits_slot_, true};
    const Operand ones{true, input.dtype, {1, count}, {count, 1}, false, ones_slot_, true};
    Products products{
        product(input, loss_.projection, loss_.bias.viewed(logits.sizes, {0, 1}), logits)};
    const auto sum_into = [&](const Operand& gradient, const Operand& factor) {
      if (gradient.present)
        products.differentiate.push_back(
            product(factor, logits, adds ? gradient : Operand(), gradient));
    };
    if (loss_.grad_input.present)
      products.differentiate.push_back(
          product(logits, transposed(loss_.projection), {}, some_rows(loss_.grad_input)));
    sum_into(loss_.grad_projection, transposed(input));
    sum_into(loss_.grad_bias.viewed({1, classes()}, {classes(), 1}), ones);
    return products;
  }

  Routines::ProjectedLoss loss_;
  size_t logits_slot_, ones_slot_;  // after the description's own
  LaunchContext context_;
  LossKernel kernel_;
  i64 piece_ = 0;                   // rows at a time
  std::vector<Products> products_;  // for each piece
  size_t products_bytes_ = 0;
  Scratch scratch_;
  size_t logits_ = 0, ones_ = 0, for_products_ = 0;
};

}  // namespace
}  // namespace cuda

RoutinePointer make_cuda_projected_loss(const RoutineSpec& spec) {
  return std::make_unique<cuda::ProjectedLoss>(spec);
}

}  // namespace graphopt::runtime

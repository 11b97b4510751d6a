#include <algorithm>
#include <span>
#include <string>

#include "runtime/failure.h"
#include "runtime/kernels/kernels.h"
#include "runtime/routine.h"
#include "runtime/support/matrix.h"

namespace graphopt::runtime {
namespace {

class EmbeddingBag final : public Routine {
 public:
  EmbeddingBag(const Routines::EmbeddingBag& bag, int threads)
      : bag_(bag),
        count_(bag.indices.sizes.at(0)),
        bags_(bag.out.sizes.at(0)),
        width_(bag.out.sizes.at(1)),
        threads_(useful_threads(static_cast<double>(count_ * width_ * 2 * move_cost), threads)) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const std::span indices(bag_.indices.in<const int64_t>(data), count_);
    const std::span offsets(bag_.offsets.in<const int64_t>(data), bag_.offsets.sizes.at(0));
    check(indices, offsets);
    std::fill_n(bag_.bag_of_index.in<int64_t>(data), bag_.bag_of_index.sizes.at(0), bags_);
    std::fill_n(bag_.bag_sizes.in<int64_t>(data), bag_.bag_sizes.sizes.at(0), 0);
    for_each_task(threads_, bags_, [&](int64_t bag, int) {
      reduce(data, indices, bag,
             {offsets[bag], bag + 1 < std::ssize(offsets) ? offsets[bag + 1] : count_});
    });
  }

 private:
  void check(std::span<const int64_t> indices, std::span<const int64_t> offsets) const {
    if (!offsets.empty() &&
        (offsets.front() != 0 || offsets.back() > count_ || !std::ranges::is_sorted(offsets))) {
      throw Failure(GRAPHOPT_FAILED, "the bags' offsets must rise from 0 to at most " +
                                         std::to_string(count_) + ", the number of indices");
    }
    const int64_t rows = bag_.weight.sizes[0];
    for (const int64_t index : indices) {
      // Eager raises a RuntimeError here, and no IndexError.
      if (index < 0 || index >= rows) {
        throw Failure(GRAPHOPT_FAILED, "index " + std::to_string(index) +
                                           " is out of range for size " + std::to_string(rows) +
                                           " in a bag of embeddings");
      }
    }
  }

  void reduce(void* const* data, std::span<const int64_t> indices, int64_t bag,
              Interval members) const {
    constexpr int64_t kLookAhead = 8;  // rows, each of which is likely to miss the caches
    const Rows<const float> table{bag_.weight.in<const float>(data), bag_.weight.strides[0]};
    const auto* factors = bag_.factors.in<const float>(data);
    float* const out = bag_.out.in<float>(data) + (bag * width_);
    const int64_t largest_count = bag_.takes_maximum ? width_ : 1;
    int64_t* const largest = bag_.largest.in<int64_t>(data) + (bag * largest_count);
    std::fill_n(out, width_, 0.0F);
    std::fill_n(largest, largest_count, 0);
    int64_t size = 0;
    for (int64_t at = members.begin; at < members.end; ++at) {
      if (bag_.bag_of_index.sizes[0] > 0) bag_.bag_of_index.in<int64_t>(data)[at] = bag;
      const float* const later = table[indices[std::min(at + kLookAhead, count_ - 1)]];
      for (int64_t i = 0; i < width_; i += cache_line / 4) __builtin_prefetch(later + i);
      if (indices[at] == bag_.padding_index) continue;
      const float* const row = table[indices[at]];
      if (bag_.takes_maximum) {
        for (int64_t i = 0; i < width_; ++i) {
          if (size > 0 && !(row[i] > out[i])) continue;
          out[i] = row[i];
          largest[i] = indices[at];
        }
      } else if (factors == nullptr) {
        kernels_.accumulate(row, out, width_);
      } else {
#pragma omp simd
        for (int64_t i = 0; i < width_; ++i) out[i] += row[i] * factors[at];
      }
      ++size;
    }
    // Eager's last mean also counts the indices that follow the last offset.
    if (bag_.takes_mean && bag == bags_ - 1) size += count_ - members.end;
    bag_.bag_sizes.in<int64_t>(data)[bag] = size;
    if (!bag_.takes_mean || size == 0) return;
#pragma omp simd
    for (int64_t i = 0; i < width_; ++i) out[i] /= static_cast<float>(size);
  }

  MatrixKernels<float> kernels_ = best_kernels<MatrixKernels<float>>();
  Routines::EmbeddingBag bag_;
  int64_t count_;  // of indices
  int64_t bags_;
  int64_t width_;
  int threads_;
};

}  // namespace

RoutinePointer make_embedding_bag(const RoutineSpec& spec) {
  return std::make_unique<EmbeddingBag>(spec.read<Routines::EmbeddingBag>(), spec.threads);
}

}  // namespace graphopt::runtime

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "runtime/routine.h"
#include "runtime/support/words.h"

namespace graphopt::runtime {
namespace {

struct Candidate {
  float value;
  int64_t index;
};

// Which of several equal values comes first depends on the algorithm, so this makes eager's choice
// between the standard library's two.
template <class Precedes>
void select(std::span<Candidate> all, int64_t k, bool is_sorted, Precedes precedes) {
  constexpr int64_t kLeastRatioForHeap = 64;
  if (k * kLeastRatioForHeap <= std::ssize(all))
    return std::partial_sort(all.begin(), all.begin() + k, all.end(), precedes);
  std::nth_element(all.begin(), all.begin() + k - 1, all.end(), precedes);
  if (is_sorted) std::sort(all.begin(), all.begin() + k - 1, precedes);
}

class TopK final : public Routine {
 public:
  TopK(const Routines::TopK& top, int threads)
      : top_(top),
        length_(top.input.sizes.back()),
        k_(top.values.sizes.back()),
        rows_(k_ == 0 ? 0
                      : std::reduce(top.input.sizes.begin(), top.input.sizes.end() - 1, int64_t{1},
                                    std::multiplies<>())),
        threads_(useful_threads(static_cast<double>(rows_ * length_ * 8 * move_cost), threads)),
        widened_(scratch_.reserve<float>(length_, threads_)),
        candidates_(scratch_.reserve<Candidate>(length_, threads_)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    const Element type = element_of(top_.input.dtype);
    const int64_t size = bytes_of(type);
    for_each_task(threads_, rows_, [&](int64_t row, int worker) {
      char* const input = top_.input.in<char>(data) + (row * length_ * size);
      float* const widened = widened_.in(scratch, worker);
      kernels_.convert({input, 0, type}, {}, AnyMatrix::of({widened}).rows(), 1, length_);
      const std::span all(candidates_.in(scratch, worker), length_);
      for (int64_t i = 0; i < length_; ++i) all[i] = {widened[i], i};
      // NaN counts as the largest.
      const auto exceeds = [](Candidate a, Candidate b) {
        return a.value > b.value || (std::isnan(a.value) && !std::isnan(b.value));
      };
      if (top_.takes_largest) {
        select(all, k_, top_.is_sorted, exceeds);
      } else {
        select(all, k_, top_.is_sorted, [&](Candidate a, Candidate b) { return exceeds(b, a); });
      }
      for (int64_t i = 0; i < k_; ++i) {
        top_.indices.in<int64_t>(data)[(row * k_) + i] = all[i].index;
        std::memcpy(top_.values.in<char>(data) + (((row * k_) + i) * size),
                    input + (all[i].index * size), size);
      }
    });
  }

 private:
  WordKernels kernels_ = best_kernels<WordKernels>();
  Routines::TopK top_;
  int64_t length_;
  int64_t k_;
  int64_t rows_;
  int threads_;
  ScratchLayout scratch_;
  ScratchArray<float> widened_;
  ScratchArray<Candidate> candidates_;
};

}  // namespace

RoutinePointer make_top_k(const RoutineSpec& spec) {
  return std::make_unique<TopK>(spec.read<Routines::TopK>(), spec.threads);
}

}  // namespace graphopt::runtime

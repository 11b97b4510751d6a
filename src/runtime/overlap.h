// Whether two strided tensors share an element. Views may interleave without doing so.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <vector>

namespace graphopt::runtime {

struct Footprint {
  int64_t first = 0;  // the address of its first byte
  int64_t element_bytes = 0;
  std::span<const int64_t> sizes;    // none is 0
  std::span<const int64_t> strides;  // none is negative

  // From its first byte to its last.
  [[nodiscard]] int64_t reach() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    return ((last + 1) * element_bytes) - 1;
  }
};

// Searches for counts, each from 0 to its bound, whose products with the steps add up to a total.
class BoundedSum {
 public:
  explicit BoundedSum(const std::map<int64_t, int64_t>& bound_by_step) {
    Term smaller;
    for (const auto& [step, bound] : bound_by_step) {
      smaller = {step, bound, smaller.most + (step * bound), std::gcd(smaller.divisor, step)};
      terms_.push_back(smaller);
    }
  }

  // Also true if the search gives up.
  bool may_equal(int64_t total) { return reaches(total, terms_.size()); }

 private:
  struct Term {
    int64_t step = 0;
    int64_t bound = 0;
    int64_t most = 0;     // that this and the smaller terms add up to
    int64_t divisor = 0;  // of their steps
  };

  bool reaches(int64_t total, size_t terms) {
    if (terms == 0) return total == 0;
    const Term& term = terms_[terms - 1];
    if (total < 0 || total > term.most || total % term.divisor != 0) return false;
    const int64_t rest = term.most - (term.step * term.bound);
    for (int64_t count = std::min(term.bound, total / term.step);
         count >= 0 && total - (count * term.step) <= rest; --count) {
      if (--tries_ < 0 || reaches(total - (count * term.step), terms - 1)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  int64_t tries_ = 1 << 20;  // a few milliseconds; slices of one tensor take a handful
};

// A byte of `a`, counted from its first, meets a byte of `b`, counted back from its last, where the
// two counts add up to the distance between those ends.
inline bool may_share_bytes(const Footprint& a, const Footprint& b) {
  std::map<int64_t, int64_t> bound_by_step;
  for (const Footprint* tensor : {&a, &b}) {
    if (tensor->element_bytes > 1) bound_by_step[1] += tensor->element_bytes - 1;
    for (size_t dim = 0; dim < tensor->sizes.size(); ++dim) {
      if (tensor->strides[dim] > 0 && tensor->sizes[dim] > 1)
        bound_by_step[tensor->strides[dim] * tensor->element_bytes] += tensor->sizes[dim] - 1;
    }
  }
  return BoundedSum(bound_by_step).may_equal(b.first - a.first + b.reach());
}

}  // namespace graphopt::runtime

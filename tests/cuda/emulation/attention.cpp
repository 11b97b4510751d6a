// Stands in for the attention of src/runtime/cuda/cudnn_graphs.cpp.
#include <array>
#include <cmath>
#include <map>

#include "cudnn_graph.h"
#include "runtime/quick_draw.h"

namespace graphopt::runtime::cuda {
namespace {

using enum CudnnAttention::Role;
using Role = CudnnAttention::Role;

class Loops {
 public:
  Loops(const CudnnAttention& problem, const emulation::Addresses& data)
      : problem_(problem), data_(data) {}

  void run() {
    for (batch_ = 0; batch_ < size(Query, 0); ++batch_) {
      for (head_ = 0; head_ < size(Query, 1); ++head_) {
        for (int64_t query = 0; query < size(Query, 2); ++query)
          problem_.has(GradOut) ? differentiate(query) : attend(query);
      }
    }
    for (const auto& [place, sum] : sums_)
      emulation::put(type_of(place.first), data_[place.first], place.second, sum);
  }

 private:
  [[nodiscard]] int64_t size(Role role, int dim) const { return problem_.tensors[role].sizes[dim]; }
  [[nodiscard]] int type_of(Role role) const {
    return static_cast<int>(role == Logsumexp ? Float::F32 : problem_.type);
  }

  // It broadcasts a mask, and shares a key's head among the queries'.
  [[nodiscard]] int64_t at(Role role, int64_t row, int64_t column) const {
    const std::vector<int64_t>& strides = problem_.tensors[role].strides;
    return (batch_ % size(role, 0) * strides[0]) +
           (head_ * size(role, 1) / size(Query, 1) * strides[1]) + (row * strides[2]) + column;
  }
  [[nodiscard]] double get(Role role, int64_t row, int64_t column) const {
    return emulation::get(type_of(role), data_[role], at(role, row, column));
  }
  void add(Role role, int64_t row, int64_t column, double term) {
    sums_[{role, at(role, row, column)}] += term;
  }

  [[nodiscard]] double dot(Role a, int64_t a_row, Role b, int64_t b_row) const {
    double sum = 0;
    for (int64_t column = 0; column < size(a, 3); ++column)
      sum += get(a, a_row, column) * get(b, b_row, column);
    return sum;
  }
  void add_row(Role to, int64_t to_row, double factor, Role from, int64_t from_row) {
    for (int64_t column = 0; column < size(to, 3); ++column)
      add(to, to_row, column, factor * get(from, from_row, column));
  }

  [[nodiscard]] double logit(int64_t query, int64_t key) const {
    if (problem_.is_causal && key > query) return -INFINITY;
    return (dot(Query, query, Key, key) * problem_.scale) +
           (problem_.has(Mask) ? get(Mask, query, key) : 0);
  }

  // Other numbers than those of graphopt's own kernels, as cuDNN's are.
  [[nodiscard]] double dropout_factor(int64_t query, int64_t key) const {
    if (!problem_.has(Seed)) return 1;
    const u64 seed =
        *static_cast<const u64*>(data_[Seed]) + *static_cast<const u64*>(data_[Offset]);
    const auto position = static_cast<u32>(
        (((((batch_ * size(Query, 1)) + head_) * size(Query, 2)) + query) * size(Key, 2)) + key);
    return quick_bits<u32>(~seed, position, 0U) * 0x1p-24 < problem_.dropout
               ? 0
               : 1 / (1.0 - problem_.dropout);
  }

  void attend(int64_t query) {
    double total = 0;
    for (int64_t key = 0; key < size(Key, 2); ++key) total += std::exp(logit(query, key));
    if (total == 0) total = 1;
    if (problem_.has(Logsumexp)) add(Logsumexp, query, 0, std::log(total));
    for (int64_t key = 0; key < size(Key, 2); ++key)
      add_row(Out, query, std::exp(logit(query, key)) / total * dropout_factor(query, key), Value,
              key);
  }

  void differentiate(int64_t query) {
    const double delta = dot(GradOut, query, Out, query);
    for (int64_t key = 0; key < size(Key, 2); ++key) {
      const double weight = std::exp(logit(query, key) - get(Logsumexp, query, 0));
      const double factor = dropout_factor(query, key);
      const double slope =
          weight * (dot(GradOut, query, Value, key) * factor - delta) * problem_.scale;
      add_row(GradValue, key, weight * factor, GradOut, query);
      add_row(GradQuery, query, slope, Key, key);
      add_row(GradKey, key, slope, Query, query);
    }
  }

  const CudnnAttention& problem_;
  const emulation::Addresses& data_;
  int64_t batch_ = 0, head_ = 0;
  std::map<std::pair<Role, int64_t>, double> sums_;
};

}  // namespace

std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnAttention& problem, int /*gpu*/) {
  for (const Role role : {Query, Key, Value, Out}) {
    const auto& [sizes, strides] = problem.tensors[role];
    if (strides[3] != 1 || sizes[3] % 8 != 0 || strides[2] % 8 != 0) return nullptr;
  }
  // As on Ampere, where larger heads have a forward but no backward.
  if (problem.has(GradOut) && problem.tensors[Query].sizes[3] > 128) return nullptr;
  return std::make_shared<emulation::LoopGraph>([=](const emulation::Addresses& data) {
    ++emulation::number("fused attentions");
    Loops(problem, data).run();
  });
}

}  // namespace graphopt::runtime::cuda

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "harness.h"

namespace graphopt::runtime::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

using Hides = std::function<bool(int64_t query, int64_t key)>;

struct Case {
  int64_t batch, heads, key_heads, queries, keys, depth;
  bool is_causal = false;
  DLDataType dtype = f32;
  int64_t value_depth = depth;
  double scale = 0.3;
};

struct Tensors {
  Tensor query, key, value, grad_out, mask;
};

// Laid out as a model has them: [batch, length, heads, depth], cut from a wider tensor.
Tensor heads_of(const Case& c, int64_t heads, int64_t length, int64_t depth) {
  const Sizes sizes{c.batch, heads, length, depth};
  return {c.dtype, sizes, strides_in_order(sizes, {0, 2, 1, 3}, 3)};
}

Tensors tensors_of(const Case& c, Tensor mask = {}) {
  return {heads_of(c, c.heads, c.queries, c.depth), heads_of(c, c.key_heads, c.keys, c.depth),
          heads_of(c, c.key_heads, c.keys, c.value_depth),
          heads_of(c, c.heads, c.queries, c.value_depth), std::move(mask)};
}

// Random where it does not hide.
Tensor mask_of(const Case& c, DLDataType dtype, const Sizes& strides, const Hides& hides) {
  const Tensor mask(dtype, {c.batch, c.heads, c.queries, c.keys}, strides);
  std::vector<double> values = mask.values();
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    if (hides(at / c.keys % c.queries, at % c.keys)) values[at] = -infinity;
  }
  mask.assign(values);
  return mask;
}

Tensor mask_of(const Case& c, const Hides& hides) {
  return mask_of(c, c.dtype, {c.queries * c.keys, 0, c.keys, 1}, hides);
}

// Rows are numbered across batch, heads and queries.
class Reference {
 public:
  Reference(const Case& c, const Tensors& t)
      : c_(c),
        rows_(c.batch * c.heads * c.queries),
        query_(t.query.values()),
        key_(t.key.values()),
        value_(t.value.values()),
        grad_out_(t.grad_out.values()),
        mask_(t.mask.values()) {}

  // out, logsumexp
  [[nodiscard]] std::vector<std::vector<double>> forward() const {
    std::vector<double> out(grad_out_.size());
    std::vector<double> logsumexp(rows_);
    for (int64_t row = 0; row < rows_; ++row) {
      const std::vector<double> logits = logits_of(row);
      double sum = 0;
      for (const double logit : logits) sum += std::exp(logit);
      logsumexp[row] = sum == 0 ? 0 : std::log(sum);
      for (int64_t k = 0; k < std::ssize(logits); ++k) {
        add(out, row, std::exp(logits[k] - logsumexp[row]), value_, key_row(row, k),
            c_.value_depth);
      }
    }
    return {out, logsumexp};
  }

  // grad_query, grad_key, grad_value
  [[nodiscard]] std::vector<std::vector<double>> backward(
      const std::vector<double>& out, const std::vector<double>& logsumexp) const {
    // Short rows make up for the rounding of a half-precision output.
    const bool is_corrected = c_.dtype.bits == 16 && c_.keys <= 512;
    const std::vector<double> used_out = is_corrected ? forward()[0] : out;
    std::vector<double> grad_query(query_.size());
    std::vector<double> grad_key(key_.size());
    std::vector<double> grad_value(value_.size());
    for (int64_t row = 0; row < rows_; ++row) {
      const std::vector<double> logits = logits_of(row);
      const double mean = dot(used_out, row, grad_out_, row, c_.value_depth);
      for (int64_t k = 0; k < std::ssize(logits); ++k) {
        const int64_t key = key_row(row, k);
        const double probability = std::exp(logits[k] - logsumexp[row]);
        const double gradient =
            probability * (dot(grad_out_, row, value_, key, c_.value_depth) - mean) * c_.scale;
        add(grad_query, row, gradient, key_, key, c_.depth);
        add(grad_key, key, gradient, query_, row, c_.depth);
        add(grad_value, key, probability, grad_out_, row, c_.value_depth);
      }
    }
    return {grad_query, grad_key, grad_value};
  }

 private:
  static double dot(const std::vector<double>& a, int64_t a_row, const std::vector<double>& b,
                    int64_t b_row, int64_t width) {
    const auto first = a.begin() + (a_row * width);
    return std::inner_product(first, first + width, b.begin() + (b_row * width), 0.0);
  }

  static void add(std::vector<double>& to, int64_t to_row, double factor,
                  const std::vector<double>& from, int64_t from_row, int64_t width) {
    for (int64_t i = 0; i < width; ++i)
      to[(to_row * width) + i] += factor * from[(from_row * width) + i];
  }

  [[nodiscard]] int64_t key_row(int64_t row, int64_t key) const {
    return (row / c_.queries / (c_.heads / c_.key_heads) * c_.keys) + key;
  }

  [[nodiscard]] std::vector<double> logits_of(int64_t row) const {
    std::vector<double> logits(c_.is_causal ? std::min(c_.keys, (row % c_.queries) + 1) : c_.keys);
    for (int64_t k = 0; k < std::ssize(logits); ++k) {
      logits[k] = (dot(query_, row, key_, key_row(row, k), c_.depth) * c_.scale) +
                  (mask_.empty() ? 0 : mask_[(row * c_.keys) + k]);
    }
    return logits;
  }

  Case c_;
  int64_t rows_;
  std::vector<double> query_, key_, value_, grad_out_, mask_;
};

void check_attention(const Case& c, const Tensors& t) {
  CAPTURE(c.batch, c.heads, c.key_heads, c.queries, c.keys, c.depth, c.is_causal, name_of(c.dtype));
  const Reference reference(c, t);
  const Tensors results = tensors_of(c);
  const Tensor& out = results.grad_out;
  const Sizes rows{c.batch, c.heads, c.queries};
  const Tensor logsumexp(c.dtype.bits == 64 ? f64 : f32, rows, strides_in_order(rows, {0, 2, 1}));
  const Described::Scoring scoring{.scale = c.scale, .is_causal = c.is_causal};
  const int64_t terms = 32 + c.depth;
  {
    INFO("forward");
    const Described::Attention attention{.query = t.query,
                                         .key = t.key,
                                         .value = t.value,
                                         .mask = t.mask,
                                         .out = out,
                                         .logsumexp = logsumexp,
                                         .scoring = scoring};
    check({make_attention, Encoded::of(attention), reference.forward(), terms});
  }
  INFO("gradient");
  const Described::AttentionGradient gradient{.grad_out = t.grad_out,
                                              .query = t.query,
                                              .key = t.key,
                                              .value = t.value,
                                              .mask = t.mask,
                                              .out = out,
                                              .logsumexp = logsumexp,
                                              .grad_query = results.query,
                                              .grad_key = results.key,
                                              .grad_value = results.value,
                                              .scoring = scoring};
  check({make_attention_gradient, Encoded::of(gradient),
         reference.backward(out.values(), logsumexp.values()), terms});
}

void check_attention(const Case& c) { check_attention(c, tensors_of(c)); }

TEST_CASE("attention in every type, with and without causality") {
  for (const DLDataType dtype : {f32, f64, bf16, f16}) {
    for (const bool is_causal : {false, true}) {
      check_attention({2, 2, 2, 53, 70, 16, is_causal, dtype});
      check_attention({1, 4, 2, 101, 37, 7, is_causal, dtype, 19});
      check_attention({1, 1, 1, 1, 1, 1, is_causal, dtype});
    }
  }
}

TEST_CASE("attention for one query") {
  for (const DLDataType dtype : {f32, bf16, f16}) {
    check_attention({2, 6, 2, 1, 700, 40, false, dtype});
    check_attention({1, 3, 3, 1, 1, 7, false, dtype, 20});
  }
}

TEST_CASE("attention across several blocks of keys and queries") {
  check_attention({1, 1, 1, 60, 1100, 8});
  check_attention({1, 2, 1, 800, 530, 4, true});
  check_attention({1, 1, 1, 300, 300, 6, true, f64});
  check_attention({1, 3, 3, 50, 90, 80});
}

TEST_CASE("attention skips only what the mask hides") {
  const std::vector<Hides> patterns{
      [](int64_t, int64_t) { return false; },
      [](int64_t, int64_t) { return true; },
      [](int64_t query, int64_t key) { return key > query; },
      [](int64_t query, int64_t key) { return key > query && (query != 7 || key != 500); },
      [](int64_t query, int64_t key) { return std::abs(key - (5 * query)) > 20; },
      [](int64_t query, int64_t key) { return key < 400 || query % 9 == 0; },
      [](int64_t query, int64_t key) { return (query + key) % 3 == 0; }};
  for (size_t pattern = 0; pattern < patterns.size(); ++pattern) {
    CAPTURE(pattern);
    const Case c{1, 2, 1, 100, 600, 5, pattern == 6};
    check_attention(c, tensors_of(c, mask_of(c, patterns[pattern])));
  }
}

TEST_CASE("an attention mask has any strides, and may be f32") {
  const Hides last_keys = [](int64_t, int64_t key) { return key >= 40; };
  const Hides some_queries = [](int64_t query, int64_t) { return query % 5 == 0; };
  for (const DLDataType dtype : {f32, f64, bf16}) {
    const Case c{2, 2, 2, 50, 75, 8, false, dtype};
    const Sizes sizes{c.batch, c.heads, c.queries, c.keys};
    for (const Tensor& mask : {mask_of(c, dtype, {c.keys, 0, 0, 1}, last_keys),
                               mask_of(c, dtype, {0, 0, 1, 0}, some_queries),
                               mask_of(c, dtype, strides_in_order(sizes, {0, 1, 3, 2}), last_keys),
                               mask_of(c, f32, strides_in_order(sizes, {2, 3, 0, 1}), last_keys)}) {
      CAPTURE(mask.operand().strides);
      check_attention(c, tensors_of(c, mask));
    }
  }
}

TEST_CASE("a NaN spreads through attention even where the mask hides it") {
  const Case c{1, 2, 2, 60, 130, 8};
  const Hides later = [](int64_t query, int64_t key) { return key > query; };
  for (const auto member : {&Tensors::query, &Tensors::key, &Tensors::value, &Tensors::grad_out}) {
    const Tensors t = tensors_of(c, mask_of(c, later));
    const int64_t length = (t.*member).operand().sizes[2];
    (t.*member).set((length * c.depth) - 1, std::nan(""));
    check_attention(c, t);
  }
  const Tensors t = tensors_of(c, mask_of(c, later));
  t.mask.set(c.keys - 2, std::nan(""));
  check_attention(c, t);
}

TEST_CASE("attention copes with logits far apart") {
  const Case c{1, 1, 1, 20, 40, 8};
  const Tensors t = tensors_of(c, mask_of(c, [](int64_t, int64_t) { return false; }));
  for (int64_t at = 0; at < c.queries * c.keys; at += 3) {
    t.mask.set(at, at % 2 == 0 ? std::numeric_limits<float>::lowest() : -static_cast<double>(at));
  }
  check_attention(c, t);
}

TEST_CASE("attention may be empty") {
  for (const DLDataType dtype : {f32, bf16}) {
    check_attention({0, 2, 2, 5, 6, 4, false, dtype});
    check_attention({2, 0, 0, 5, 6, 4, false, dtype});
    check_attention({2, 2, 1, 0, 6, 4, true, dtype});
    check_attention({2, 2, 1, 5, 0, 4, false, dtype});
    check_attention({2, 2, 2, 5, 6, 0, false, dtype});
  }
}

}  // namespace
}  // namespace graphopt::runtime::testing

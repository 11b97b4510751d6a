#include <omp.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <limits>
#include <thread>

#include "harness.h"
#include "runtime/onednn/onednn.h"
#include "runtime/program.h"

namespace graphopt::runtime::testing {
namespace {

enum class Order : uint8_t {
  Rows,
  Columns,
  Spaced,
  SameRows,
  SameColumns,
  Scalar,
  Interleaved,
  Absent
};

struct Case {
  int64_t m, k, n;
  Order a = Order::Rows;
  Order b = Order::Rows;
  Order addend = Order::Absent;
  Order out = Order::Rows;
  DLDataType dtype = f32;
  Sizes batch;  // empty, or one size
};

Tensor matrix(const Case& c, int64_t rows, int64_t columns, Order order) {
  if (order == Order::Absent) return {};
  const int64_t batch = c.batch.empty() ? 1 : c.batch[0];
  const std::vector<Sizes> strides{{rows * columns, columns, 1},
                                   {rows * columns, 1, rows},
                                   {(rows * ((2 * columns) + 3)) + 1, (2 * columns) + 3, 2},
                                   {0, 0, 1},
                                   {rows, 1, 0},
                                   {0, 0, 0},
                                   {columns, (batch * columns) + 5, 1}};
  const Sizes& chosen = strides[static_cast<size_t>(order)];
  if (c.batch.empty()) return {c.dtype, {rows, columns}, {chosen[1], chosen[2]}};
  return {c.dtype, {c.batch[0], rows, columns}, chosen};
}

std::vector<Tensor> operands_of(const Case& c) {
  return {matrix(c, c.m, c.k, c.a), matrix(c, c.k, c.n, c.b), matrix(c, c.m, c.n, c.addend),
          matrix(c, c.m, c.n, c.out)};
}

Encoded product_of(const std::vector<Tensor>& operands) {
  return Encoded::of(Described::Matmul{
      .a = operands[0], .b = operands[1], .addend = operands[2], .out = operands[3]});
}

void check_product(const Case& c, const std::vector<Tensor>& operands,
                   RoutineFactory* make = make_matmul) {
  CAPTURE(c.m, c.k, c.n, c.a, c.b, c.addend, c.out, name_of(c.dtype), c.batch);
  const int64_t rows = (c.batch.empty() ? 1 : c.batch[0]) * c.m;
  const std::vector<double> a = operands[0].values();
  const std::vector<double> b = operands[1].values();
  std::vector<double> out = operands[2].values();
  out.resize(rows * c.n);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < c.k; ++k) {
      const int64_t b_row = ((row / c.m * c.k) + k) * c.n;
      for (int64_t n = 0; n < c.n; ++n) out[(row * c.n) + n] += a[(row * c.k) + k] * b[b_row + n];
    }
  }
  check({make, product_of(operands), {out}, c.k});
}

void check_product(const Case& c) { check_product(c, operands_of(c)); }

using enum Order;

TEST_CASE("a product has correct tails") {
  for (const DLDataType dtype : {f32, f64}) {
    for (int64_t m = 1; m <= 13; ++m) {
      for (const int64_t n : {1, 3, 8, 16, 17, 40, 64, 83}) {
        check_product({m, 19, n, Rows, m % 2 == 0 ? Rows : Columns, SameRows, Rows, dtype});
      }
    }
  }
}

TEST_CASE("a product takes any strides") {
  for (const Order a : {Rows, Columns, Spaced, SameRows, SameColumns, Scalar}) {
    for (const Order b : {Rows, Columns, Spaced, SameRows, SameColumns, Scalar}) {
      for (const Order out : {Rows, Columns}) check_product({21, 18, 32, a, b, a, out, f32, {2}});
    }
  }
}

TEST_CASE("a product takes every type") {
  for (const DLDataType dtype : {f64, bf16, f16}) {
    for (const Order order : {Rows, Columns, Spaced, SameRows, SameColumns, Scalar}) {
      check_product({37, 71, 45, order, Columns, order, Rows, dtype, {3}});
      check_product({70, 131, 97, Columns, order, order, Columns, dtype});
    }
    check_product({70, 1100, 97, Rows, Columns, SameRows, Rows, dtype});
  }
}

TEST_CASE("a product of few rows reads half-precision weights as they are") {
  for (const DLDataType dtype : {bf16, f16}) {
    for (int64_t m = 1; m <= 6; ++m)
      check_product(
          {m, 131 + m, 500 + m, Rows, m % 2 == 0 ? Rows : Columns, SameRows, Rows, dtype});
  }
}

TEST_CASE("a bf16 product is divided into boxes and blocks") {
  check_product({1100, 1101, 20, Rows, Columns, Rows, Rows, bf16});
  check_product({31, 301, 1500, Columns, Rows, SameRows, Rows, bf16});
  check_product({16, 9001, 24, Columns, Rows, SameRows, Rows, bf16});
}

// oneDNN is chosen only on a CPU with AMX, so this also calls it directly.
RoutinePointer make_in_onednn_if_possible(const RoutineSpec& spec) {
  const auto own = [spec] { return make_matmul(spec); };
  RoutinePointer onednn = has_half_instructions(bf16)
                              ? try_onednn_matmul(spec.read<Routines::Matmul>(), spec.threads)
                              : nullptr;
  return onednn ? with_full_team(std::move(onednn), own) : own();
}

TEST_CASE("an f32 factor beside a bf16 one, and an f32 result") {
  for (const auto make : {make_in_onednn_if_possible, static_cast<RoutineFactory*>(make_matmul)}) {
    for (const Order order : {Rows, Columns}) {
      for (const size_t wide : {0, 1}) {
        const Case c{45, 77, 70, order, order, order == Rows ? Rows : SameRows};
        Case narrow = c;
        narrow.dtype = bf16;
        std::vector<Tensor> operands = operands_of(c);
        operands[wide].assign(operands_of(narrow)[wide].values());
        operands[1 - wide] = operands_of(narrow)[1 - wide];
        check_product(c, operands, make);
      }
    }
  }
}

TEST_CASE("a batch of bf16 products in any layout") {
  for (const Order a : {Rows, Columns, Interleaved}) {
    for (const Order b : {Rows, Columns, Interleaved}) {
      check_product({53, 71, 67, a, b, a == b ? SameRows : Absent, Rows, bf16, {3}});
    }
  }
  check_product({1, 801, 700, Columns, Columns, SameRows, Columns, bf16});
  check_product({801, 700, 1, Rows, Columns, SameRows, Rows, bf16});
  check_product({801, 1, 700, Columns, Rows, Absent, Rows, bf16, {1}});
}

TEST_CASE("a large product is divided into boxes and blocks") {
  check_product({150, 600, 70, Rows, Columns, SameRows});
  check_product({290, 300, 80, Columns, Rows, Rows});
  check_product({9, 530, 1100, Rows, Rows, SameColumns});
  check_product({16, 9000, 24, Columns, Rows, SameRows});
  check_product({8, 9000, 16, Rows, Columns, Rows, Columns, f64, {3}});
  check_product({1, 700, 900, Rows, Columns});
  check_product({1, 83, 50, Rows, Columns, SameRows});
  check_product({900, 700, 1, Rows, Rows, Scalar});
  check_product({20, 70, 80, Columns, Columns, SameRows, Rows, f32, {14}});
  check_product({20, 30, 48, Rows, Columns, Absent, Rows, f32, {61}});
}

TEST_CASE("a product may be empty") {
  for (const DLDataType dtype : {f32, bf16}) {
    for (const Order addend : {Absent, SameRows, Columns}) {
      check_product({5, 0, 20, Rows, Rows, addend, Rows, dtype});
      check_product({0, 4, 20, Rows, Columns, addend, Columns, dtype});
      check_product({5, 4, 0, Columns, Rows, addend, Rows, dtype});
      check_product({5, 4, 3, Rows, Rows, addend, Rows, dtype, {0}});
    }
  }
}

TEST_CASE("a product spreads NaN and infinity only where they belong") {
  for (const DLDataType dtype : {f32, f64, bf16, f16}) {
    const Case c{70, 121, 67, Rows, Columns, Absent, Rows, dtype};
    const std::vector<Tensor> operands = operands_of(c);
    operands[0].set(c.k - 1, std::nan(""));
    operands[0].set(3 * c.k, 0);
    operands[1].set(c.n - 1, std::numeric_limits<double>::infinity());
    check_product(c, operands);
  }
}

TEST_CASE("several threads run one product at once") {
  for (const DLDataType dtype : {f32, bf16}) {
    const Case c{100, 300, 90, Rows, Columns, SameRows, Rows, dtype};
    const std::vector<Tensor> operands = operands_of(c);
    const RoutineSpec spec = spec_of(product_of(operands), 2);
    omp_set_num_threads(spec.threads);
    const RoutinePointer routine = make_matmul(spec);
    const auto run = [&](const Tensor& out) {
      omp_set_num_threads(spec.threads);
      const std::vector<void*> data{operands[0].data(), operands[1].data(), operands[2].data(),
                                    out.data()};
      const auto scratch = guarded_memory(routine->scratch_bytes(), 64);
      for (int repeat = 0; repeat < 20; ++repeat) routine->run(data.data(), scratch.get());
    };
    run(operands[3]);

    const std::vector<Tensor> results{matrix(c, c.m, c.n, Rows), matrix(c, c.m, c.n, Rows)};
    {
      const std::jthread first(run, results[0]);
      const std::jthread second(run, results[1]);
    }
    for (const Tensor& result : results) CHECK((result.values() == operands[3].values()));
  }
}

TEST_CASE("a product refuses what it cannot compute") {
  CHECK_THROWS_WITH(check_product({2, 2, 2, Rows, Rows, Absent, Spaced}),
                    Catch::Matchers::ContainsSubstring("must be dense"));

  const Operand integers{true, {kDLInt, 32, 1}, {2, 2}, {2, 1}};
  CHECK_THROWS_WITH(make_matmul({.a = integers, .b = integers, .out = integers}, 1),
                    Catch::Matchers::ContainsSubstring("f32, f64, bf16 or f16"));

  const Operand floats{true, f32, {2, 2}, {2, 1}};
  const IsaLimit limit("sse9");
  CHECK_THROWS_WITH(make_matmul({.a = floats, .b = floats, .out = floats}, 1),
                    Catch::Matchers::ContainsSubstring("GRAPHOPT_MAX_ISA is 'sse9'"));
}

}  // namespace
}  // namespace graphopt::runtime::testing

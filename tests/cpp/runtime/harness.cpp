#include "harness.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <new>
#include <numeric>
#include <random>
#include <ranges>

namespace graphopt::runtime::testing {
namespace {

constexpr int poison = 0xff;

template <typename T>
T& element(std::byte* data, int64_t offset) {
  return reinterpret_cast<T*>(data)[offset];
}

double read(DLDataType dtype, std::byte* data, int64_t offset) {
  if (dtype.bits == 64) return element<double>(data, offset);
  if (dtype.bits == 32) return element<float>(data, offset);
  if (dtype.code == kDLFloat) return static_cast<double>(element<_Float16>(data, offset));
  return std::bit_cast<float>(uint32_t{element<uint16_t>(data, offset)} << 16U);
}

void write(DLDataType dtype, std::byte* data, int64_t offset, double value) {
  const auto single = static_cast<float>(value);
  if (dtype.bits == 64) {
    element<double>(data, offset) = value;
  } else if (dtype.bits == 32) {
    element<float>(data, offset) = single;
  } else if (dtype.code == kDLFloat) {
    element<_Float16>(data, offset) = static_cast<_Float16>(single);
  } else {
    element<uint16_t>(data, offset) = std::bit_cast<uint32_t>(single) >> 16U;
  }
}

// Half types may round once, at the end. All else is the error of summing in f32 or f64.
bool is_close(double found, double expected, DLDataType dtype, int64_t terms) {
  if (std::isnan(expected)) return std::isnan(found);
  if (std::isinf(expected)) return found == expected;
  const double summing = dtype.bits == 64 ? 0x1p-52 : 0x1p-23;
  const double half_rounding = dtype.code == kDLBfloat ? 0x1p-8 : 0x1p-11;
  const double rounding = dtype.bits == 16 ? half_rounding : summing;
  return std::abs(found - expected) <=
         (rounding * std::abs(expected)) +
             (summing * static_cast<double>(terms + 4) * (1 + (std::abs(expected) / 8)));
}

void check_result(const Tensor& result, const std::vector<double>& expected, int64_t terms) {
  const DLDataType dtype = result.operand().dtype;
  const std::vector<double> found = result.values();
  REQUIRE(found.size() == expected.size());
  for (size_t index = 0; index < found.size(); ++index) {
    if (!is_close(found[index], expected[index], dtype, terms)) {
      FAIL("element " << index << " is " << found[index] << ", not " << expected[index]);
    }
  }
  const size_t size = dtype.bits / 8;
  size_t written = 0;
  for (const std::byte* at = result.data(); at < result.data() + result.bytes(); at += size) {
    if (std::any_of(at, at + size, [](std::byte byte) { return byte != std::byte{poison}; })) {
      ++written;
    }
  }
  REQUIRE(written <= found.size());
}

void check_with(const Call& call, int threads) {
  omp_set_num_threads(threads);
  const std::vector<Tensor>& tensors = call.description.tensors;
  std::vector<void*> data;
  for (const Tensor& tensor : tensors) data.push_back(tensor.data());
  const RoutinePointer routine = call.make(spec_of(call.description, threads));
  const auto end = std::ranges::find_if(std::views::reverse(tensors), [](const Tensor& tensor) {
                     return tensor.operand().present;
                   }).base();
  const std::vector<Tensor> results(end - std::ssize(call.expected), end);
  const auto run = [&] {
    for (const Tensor& result : results) std::memset(result.data(), poison, result.bytes());
    routine->run(data.data(), guarded_memory(routine->scratch_bytes(), 64).get());
    std::vector<std::byte> bytes;
    for (const Tensor& result : results) {
      bytes.insert(bytes.end(), result.data(), result.data() + result.bytes());
    }
    return bytes;
  };

  const auto check_results = [&] {
    for (size_t result = 0; result < results.size(); ++result) {
      CAPTURE(result);
      check_result(results[result], call.expected[result], call.terms);
    }
  };

  const std::vector<std::byte> first = run();
  check_results();
  if (threads == 1) return;
  const bool is_repeatable = run() == first;
  REQUIRE(is_repeatable);

  INFO("on a team of one");
  const int levels = omp_get_max_active_levels();
  omp_set_max_active_levels(0);
  run();
  omp_set_max_active_levels(levels);
  check_results();
}

std::minstd_rand generator;  // NOLINT(bugprone-random-generator-seed): repeatable

// A test's data does not depend on which tests ran before it.
struct Reseeder : Catch::EventListenerBase {
  using EventListenerBase::EventListenerBase;
  void testCaseStarting(const Catch::TestCaseInfo& /*test*/) override {
    generator.seed();  // NOLINT(bugprone-random-generator-seed): repeatable
  }
};
CATCH_REGISTER_LISTENER(Reseeder)

}  // namespace

std::string name_of(DLDataType dtype) {
  return (dtype.code == kDLBfloat ? "bf" : "f") + std::to_string(dtype.bits);
}

Sizes strides_in_order(const Sizes& sizes, const std::vector<size_t>& order, int64_t gap) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(sizes[*dim], 1) + (dim == order.rbegin() ? gap : 0);
  }
  return strides;
}

Sizes contiguous(const Sizes& sizes) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return strides_in_order(sizes, order);
}

std::shared_ptr<std::byte> guarded_memory(size_t bytes, size_t alignment) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t usable = (bytes + page - 1) / page * page;
  void* mapping =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(mapping);
  std::memset(start, poison, usable);
  mprotect(start + usable, page, PROT_NONE);
  return {start + ((usable - bytes) / alignment * alignment),
          [=](std::byte*) { munmap(mapping, usable + page); }};
}

Tensor::Tensor(DLDataType dtype, const Sizes& sizes, const Sizes& strides)
    : operand_{true, dtype, sizes, strides} {
  const std::vector<int64_t> places = offsets();
  bytes_ = places.empty() ? 0 : (std::ranges::max(places) + 1) * (dtype.bits / 8);
  memory_ = guarded_memory(bytes_, dtype.bits / 8);

  std::uniform_real_distribution<double> uniform(-1, 1);
  for (const int64_t offset : places) write(dtype, data(), offset, uniform(generator));
}

std::vector<int64_t> Tensor::offsets() const {
  std::vector<int64_t> offsets{0};
  for (size_t dim = 0; dim < operand_.sizes.size(); ++dim) {
    std::vector<int64_t> inner;
    inner.reserve(offsets.size() * operand_.sizes[dim]);
    for (const int64_t outer : offsets) {
      for (int64_t i = 0; i < operand_.sizes[dim]; ++i) {
        inner.push_back(outer + (i * operand_.strides[dim]));
      }
    }
    offsets = std::move(inner);
  }
  return offsets;
}

std::vector<double> Tensor::values() const {
  std::vector<double> values;
  if (!operand_.present) return values;
  for (const int64_t offset : offsets()) values.push_back(read(operand_.dtype, data(), offset));
  return values;
}

void Tensor::assign(const std::vector<double>& values) const {
  size_t index = 0;
  for (const int64_t offset : offsets()) write(operand_.dtype, data(), offset, values.at(index++));
}

void Tensor::set(int64_t index, double value) const {
  write(operand_.dtype, data(), offsets().at(index), value);
}

RoutineSpec spec_of(const Encoded& description, int threads) {
  RoutineSpec spec{.description = {.integers = description.integers, .reals = description.reals},
                   .threads = threads};
  for (const Tensor& tensor : description.tensors)
    spec.description.tensors.push_back(tensor.operand());
  return spec;
}

void check(const Call& call) {
  for (const char* isa : {"avx512", "avx2", "baseline"}) {
    const IsaLimit limit(isa);
    for (const int threads : {1, 2, 7}) {
      CAPTURE(isa, threads);
      check_with(call, threads);
    }
  }
}

IsaLimit::IsaLimit(const char* name) { setenv("GRAPHOPT_MAX_ISA", name, 1); }
IsaLimit::~IsaLimit() { unsetenv("GRAPHOPT_MAX_ISA"); }

}  // namespace graphopt::runtime::testing

#include "bridge/bridge.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

namespace {

using Catch::Matchers::ContainsSubstring;
using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

template <class T>
struct Array {
  std::vector<T> values;
  Integers sizes{static_cast<int64_t>(values.size())};
  Integers strides;
  size_t offset = 0;

  operator DLTensor() {
    return {.data = values.data(),
            .device = {kDLCPU, 0},
            .ndim = static_cast<int32_t>(sizes.size()),
            .dtype = {std::is_integral_v<T> ? kDLInt : kDLFloat, 8 * sizeof(T), 1},
            .shape = sizes.data(),
            .strides = strides.empty() ? nullptr : strides.data(),
            .byte_offset = offset * sizeof(T)};
  }
};

const DLTensor unwanted{.ndim = -1};

class Call {
 public:
  Call(const std::string& op, int tensors, const std::string& args) {
    const std::string text = R"({"op": ")" + op + R"(", "tensors": )" + std::to_string(tensors) +
                             R"(, "args": )" + args + "}";
    call_.reset(graphopt_torch_prepare(text.c_str(), &error_));
  }

  int run(const std::vector<DLTensor>& tensors, const Integers& integers = {},
          const std::vector<double>& reals = {}) {
    INFO(message());
    REQUIRE(get());
    return graphopt_torch_run(get(), tensors.data(), static_cast<int>(tensors.size()),
                              integers.data(), reals.data(), &error_);
  }

  // Each result's sizes, followed by its strides.
  std::vector<Integers> infer(const std::vector<DLTensor>& tensors, const Integers& integers = {}) {
    REQUIRE(get());
    std::vector<Integers> types;
    const auto receive = [](void* context, const DLTensor* result) {
      Integers& type = static_cast<std::vector<Integers>*>(context)->emplace_back();
      type.assign(result->shape, result->shape + result->ndim);
      type.insert(type.end(), result->strides, result->strides + result->ndim);
    };
    graphopt_torch_infer(get(), tensors.data(), integers.data(), nullptr, receive, &types, &error_);
    return types;
  }

  [[nodiscard]] const GraphoptTorchCall* get() const { return call_.get(); }
  [[nodiscard]] std::string message() const { return error_.message; }

 private:
  graphopt_error error_{};
  std::unique_ptr<GraphoptTorchCall, void (*)(GraphoptTorchCall*)> call_{nullptr,
                                                                         graphopt_torch_release};
};

}  // namespace

TEST_CASE("schemas are found by the graph format's op names") {
  CHECK(std::string(graphopt_torch_schema("aten.relu.default")) ==
        "aten::relu(Tensor self) -> Tensor");
  CHECK_THAT(graphopt_torch_schema("aten.add.Tensor"), ContainsSubstring("Scalar alpha=1"));
  CHECK(graphopt_torch_schema("aten.add.missing") == nullptr);
  CHECK(graphopt_torch_schema("") == nullptr);
}

TEST_CASE("an op has several results, of which some may be unwanted") {
  Call sort("aten.sort.default", 1, R"([{"tensor": 0}, {"int_slot": 0}, true])");
  Array<float> x{{1, 3, 2}}, values{Floats(3)};
  Array<int64_t> indices{Integers(3)};
  REQUIRE(sort.run({x, values, unwanted}, {0}) == GRAPHOPT_OK);
  CHECK(values.values == Floats{3, 2, 1});
  REQUIRE(sort.run({x, unwanted, indices}, {-1}) == GRAPHOPT_OK);
  CHECK(indices.values == Integers{1, 2, 0});
}

TEST_CASE("strides and offsets are honoured in arguments and results") {
  Call negate("aten.neg.default", 1, R"([{"tensor": 0}])");
  Array<float> x{{0, 1, 2, 3, 4}, {2, 2}, {1, 2}, 1}, y{Floats(6), {2, 2}, {3, 1}, 1};
  REQUIRE(negate.run({x, y}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{0, -1, -3, 0, -2, -4});
}

TEST_CASE("a number passed for a tensor does not promote the result") {
  Call add("aten.add.Tensor", 1, R"([{"tensor": 0}, {"float_slot": 0}, 2])");
  Array<float> x{{1}, {}}, y{{0}, {}};
  REQUIRE(add.run({x, y}, {}, {0.25}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{1.5});
}

TEST_CASE("lists hold tensors, optional tensors and slots") {
  Array<float> x{{1, 2, 3, 4}, {2, 2}}, first{Floats(2), {2, 1}}, second = first;
  Call split("aten.split_with_sizes_copy.default", 1,
             R"([{"tensor": 0}, [1, {"int_slot": 0}], 1])");
  REQUIRE(split.run({x, first, second}, {1}) == GRAPHOPT_OK);
  CHECK(second.values == Floats{2, 4});

  Array<float> y{Floats(4), {2, 2}};
  Call cat("aten.cat.default", 2, R"([[{"tensor": 1}, {"tensor": 0}], 0])");
  first.sizes = second.sizes = {1, 2};
  REQUIRE(cat.run({first, second, y}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{2, 4, 1, 3});

  Array<int64_t> columns{{1, 1}};
  Call index("aten.index.Tensor", 2, R"([{"tensor": 0}, [null, {"tensor": 1}]])");
  REQUIRE(index.run({x, columns, y}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{2, 2, 4, 4});
  columns.values[0] = 2;
  CHECK(index.run({x, columns, y}) == GRAPHOPT_BAD_INDEX);
  CHECK_THAT(index.message(), ContainsSubstring("aten.index.Tensor: index 2 is out of bounds"));
}

TEST_CASE("one number stands for a list of fixed length") {
  Call pool("aten.max_pool2d.default", 1, R"([{"tensor": 0}, 2, [], 0, 1, false])");
  Array<float> x{{1, 5, 3, 4}, {1, 2, 2}}, y{{0}, {1, 1, 1}};
  REQUIRE(pool.run({x, y}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{5});
}

TEST_CASE("factories take dtypes, layouts, devices and memory formats") {
  Call full("aten.full_like.default", 1,
            R"([{"tensor": 0}, {"float": "-inf"}, {"dtype": "float64"}, {"layout": "strided"},
                {"device": "cpu"}, false, {"memory_format": "preserve_format"}])");
  Array<float> x{{1}};
  Array<double> y{{0}};
  REQUIRE(full.run({x, y}) == GRAPHOPT_OK);
  CHECK(y.values[0] == -std::numeric_limits<double>::infinity());
}

TEST_CASE("an undefined result is counted") {
  Call gradient("aten.native_layer_norm_backward.default", 3,
                R"([{"tensor": 0}, {"tensor": 0}, [2], {"tensor": 1}, {"tensor": 2}, null, null,
                    [true, false, false]])");
  Array<float> x{{1, 1}, {1, 2}}, mean{{1}, {1, 1}}, scale = mean, dx = x;
  REQUIRE(gradient.run({x, mean, scale, dx, unwanted, unwanted}) == GRAPHOPT_OK);
  CHECK(dx.values == Floats{0, 0});
  CHECK(gradient.run({x, mean, scale, dx, dx, unwanted}) == GRAPHOPT_FAILED);
  CHECK_THAT(gradient.message(), ContainsSubstring("result 1 is undefined"));
}

TEST_CASE("a mutating op writes the caller's memory") {
  Call add("aten.add_.Scalar", 1, R"([{"tensor": 0}, 1, 1])");
  Array<float> x{{1, 2}};
  REQUIRE(add.run({x, unwanted}) == GRAPHOPT_OK);
  CHECK(x.values == Floats{2, 3});
}

TEST_CASE("a custom op runs on several threads at once") {
  const Call scale("bridge_test.scale.default", 1, R"([{"tensor": 0}, 2, {"string": "-"}])");
  REQUIRE(scale.get());
  std::vector<Array<float>> results(4, {Floats(2)});
  {
    std::vector<std::jthread> threads;
    for (auto& y : results) {
      threads.emplace_back([&] {
        Array<float> x{{1, 2}};
        const std::vector<DLTensor> tensors{x, y};
        graphopt_error error;
        graphopt_torch_run(scale.get(), tensors.data(), 2, nullptr, nullptr, &error);
      });
    }
  }
  for (const auto& y : results) CHECK(y.values == Floats{-2, -4});
}

TEST_CASE("an argument that an op keeps outlives the caller's memory") {
  Call previous("bridge_test.previous.default", 1, R"([{"tensor": 0}])");
  Array<float> x{{1}}, y{{0}};
  REQUIRE(previous.run({x, y}) == GRAPHOPT_OK);
  x.values[0] = 2;
  REQUIRE(previous.run({x, y}) == GRAPHOPT_OK);
  CHECK(y.values == Floats{1});
}

TEST_CASE("a bad call is refused when it is prepared") {
  const auto refusal = [](const std::string& op, const std::string& args) {
    const Call call(op, 1, args);
    CHECK(call.get() == nullptr);
    return call.message();
  };
  CHECK_THAT(refusal("nowhere.op.default", "[]"), ContainsSubstring("nowhere.op.default: no such"));
  CHECK_THAT(refusal("aten.neg.default", "["), ContainsSubstring("parse error"));
  CHECK_THAT(refusal("aten.neg.default", "[]"), ContainsSubstring("expected 1 arguments"));
  CHECK_THAT(refusal("aten.neg.default", R"([{"tensor": 1}])"), ContainsSubstring("no tensor 1"));
  CHECK_THAT(refusal("aten.neg.default", R"([{"string": "x"}])"),
             ContainsSubstring("argument 'self': expected Tensor"));
}

TEST_CASE("failures at run time become errors") {
  Array<float> x{{1, 2}}, shorter{{0}};
  Array<double> wider{{0, 0}};
  Call negate("aten.neg.default", 1, R"([{"tensor": 0}])");
  CHECK(negate.run({x, shorter}) == GRAPHOPT_FAILED);
  CHECK_THAT(negate.message(), ContainsSubstring("should be Float[1], but is Float[2]"));
  CHECK(negate.run({x, wider}) == GRAPHOPT_FAILED);
  CHECK(negate.run({x}) == GRAPHOPT_FAILED);
  CHECK(negate.run({}) == GRAPHOPT_FAILED);

  Call thrower("bridge_test.throw_integer.default", 1, R"([{"tensor": 0}])");
  CHECK(thrower.run({x, unwanted}) == GRAPHOPT_FAILED);
}

TEST_CASE("Meta kernels give types without data") {
  Array<float> transposed{{}, {3, 1L << 40}, {1, 3}};
  CHECK(Call("aten.neg.default", 1, R"([{"tensor": 0}])").infer({transposed}) ==
        std::vector<Integers>{{3, 1L << 40, 1, 3}});
  Call zeros("aten.zeros.default", 0,
             R"([[{"int_slot": 0}], null, null, {"device": "cpu"}, null])");
  CHECK(zeros.infer({}, {1L << 50}) == std::vector<Integers>{{1L << 50, 1}});

  Call nonzero("aten.nonzero.default", 1, R"([{"tensor": 0}])");
  CHECK(nonzero.infer({transposed}).empty());
  CHECK_THAT(nonzero.message(), ContainsSubstring("aten.nonzero.default: "));
}

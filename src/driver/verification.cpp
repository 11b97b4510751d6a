#include "driver/verification.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "driver/trial.h"
#include "ops/torch_ops.h"
#include "support/format.h"

namespace graphopt {
namespace {

// A rewrite may round differently, by this much more than the library without it does.
constexpr double kLeeway = 8;
// The library without any rewrite is wrong if it is this much further off than is usual.
constexpr double kWorstConditioning = 1000;
constexpr double kWorstError = 0.25;
// A gradient that is zero but for rounding is measured against this share of the largest one.
constexpr double kNoiseFloor = 1e-2;

struct Difference {
  double error = 0;
  std::string name;
};

double usual_error(const Graph& graph) {
  static const std::map<DType, double> errors = {
      {DType::BF16, 2e-2}, {DType::F16, 3e-3}, {DType::F32, 2e-5}};
  double error = 1e-12;
  for (const Node* node : graph.nodes()) {
    for (const auto& type : node->result_types()) {
      if (type && errors.contains(type->dtype)) error = std::max(error, errors.at(type->dtype));
    }
  }
  return error;
}

double root_mean_square(const std::vector<double>& elements) {
  double sum = 0;
  for (const double element : elements) sum += std::isfinite(element) ? element * element : 0;
  return elements.empty() ? 0 : std::sqrt(sum / static_cast<double>(elements.size()));
}

double relative_error(const std::vector<double>& expected, std::vector<double> found,
                      double least_scale) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (found.size() != expected.size()) return kInfinity;
  for (size_t i = 0; i < found.size(); ++i) {
    const bool is_same =
        found[i] == expected[i] || (std::isnan(found[i]) && std::isnan(expected[i]));
    found[i] = is_same ? 0 : found[i] - expected[i];
    if (!std::isfinite(found[i])) return kInfinity;
  }
  const double error = root_mean_square(found);
  return error == 0 ? 0 : error / std::max(root_mean_square(expected), least_scale);
}

Difference largest_difference(const std::vector<Observation>& expected,
                              const std::vector<Observation>& found) {
  double largest_gradient = 0;
  for (const Observation& tensor : expected) {
    if (tensor.kind == Exit::Kind::Gradient)
      largest_gradient = std::max(largest_gradient, root_mean_square(tensor.elements));
  }
  Difference largest;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double least_scale =
        expected[i].kind == Exit::Kind::Gradient ? kNoiseFloor * largest_gradient : 0;
    const double error = relative_error(expected[i].elements, found[i].elements, least_scale);
    if (error > largest.error) largest = {error, expected[i].name};
  }
  return largest;
}

void refuse_random_ops(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    const Arg& dropout = node->call().arg("dropout_p");
    if (node->op().traits.random && ops::is_torch_builtin(node->op()) && !dropout.is_number(0)) {
      fail<UnsupportedError>(
          "the graph cannot be verified, because {} is random\n  help: export the model with its "
          "dropout set to 0",
          describe(*node));
    }
  }
}

}  // namespace

double verify_against_torch(const Graph& original, const std::vector<std::string>& steps,
                            const std::function<std::string(size_t)>& library_after) {
  refuse_random_ops(original);
  const auto running = [](const auto& action) {
    try {
      return action();
    } catch (const UnsupportedError& error) {
      const bool lacks_op =
          std::string_view(error.what()).find("no such op") != std::string_view::npos;
      fail<UnsupportedError>("the graph cannot be verified: {}{}", error.what(),
                             lacks_op ? "\n  help: --plugin loads a library that registers the op; "
                                        "one that Python registers cannot be verified here"
                                      : "");
    }
  };
  const std::vector<Observation> expected = running([&] { return try_in_torch(original); });
  const auto difference_after = [&](size_t count) {
    const std::string library = library_after(count);
    return largest_difference(expected, running([&] { return try_library(original, library); }));
  };

  const double usual = usual_error(original);
  const Difference whole = difference_after(steps.size());
  if (whole.error <= usual) return whole.error;
  const Difference plain = steps.empty() ? whole : difference_after(0);
  if (plain.error > std::min(kWorstConditioning * usual, kWorstError)) {
    fail<CheckError>(
        "without any rule, {} differs from libtorch's by a relative error of {:.1e}\n"
        "  note: either the graph magnifies rounding, or this is a bug in graphopt",
        plain.name, plain.error);
  }
  const double allowed = std::max(usual, kLeeway * plain.error);
  if (whole.error <= allowed) return whole.error;

  size_t good = 0;
  size_t bad = steps.size();
  Difference first = whole;
  while (bad - good > 1) {
    const size_t middle = (good + bad) / 2;
    Difference difference = difference_after(middle);
    if (difference.error <= allowed) {
      good = middle;
    } else {
      bad = middle;
      first = std::move(difference);
    }
  }
  fail<CheckError>(
      "{} changes the results:\n  {} differs from libtorch's by a relative error of {:.1e}, and "
      "rounding explains {:.1e}\n"
      "  note: it is rewrite {} of {}, and those before it pass",
      steps[good], first.name, first.error, allowed, bad, steps.size());
}

}  // namespace graphopt

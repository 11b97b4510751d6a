#include "verify/verification.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "ir/subgraphs.h"
#include "ops/default_dtype.h"
#include "ops/random.h"
#include "support/format.h"
#include "verify/trial.h"
#include "verify/trial_sizes.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// A rewrite may round differently, by this much more than the library without it does.
constexpr double kLeeway = 8;
// The library without any rewrite is wrong if it is this much further off than is usual.
constexpr double kWorstConditioning = 1000;
constexpr double kWorstError = 0.25;
// A gradient that is zero but for rounding is measured against this share of the largest one.
constexpr double kNoiseFloor = 1e-2;
// The second call shows whether state is kept, and the third whether it goes on changing.
constexpr int kCalls = 3;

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

Difference largest_difference(const Observations& expected, const Observations& found) {
  double largest_gradient = 0;
  for (const auto& [name, tensor] : expected) {
    if (tensor.is_gradient)
      largest_gradient = std::max(largest_gradient, root_mean_square(tensor.elements.values));
  }
  Difference largest;
  for (const auto& [name, tensor] : expected) {
    const auto twin = found.find(name);
    const bool is_alike =
        twin != found.end() && twin->second.elements.sizes == tensor.elements.sizes;
    const double error =
        is_alike ? relative_error(tensor.elements.values, twin->second.elements.values,
                                  tensor.is_gradient ? kNoiseFloor * largest_gradient : 0)
                 : kInfinity;
    if (error > largest.error) largest = {error, name};
  }
  return largest;
}

// libtorch draws other numbers than a library, and runs no branch or loop of a graph.
bool needs_library_as_reference(const Graph& graph, bool has_archive) {
  bool needs = false;
  for (const Node* node : graph.nodes()) {
    const bool draws = node->op().traits.random && node->op().is_torch_builtin() &&
                       !node->call().arg("dropout_p").is_number(0);
    if (draws && !ops::can_draw_from_key(*node)) {
      fail<UnsupportedError>(
          "the graph cannot be verified, because {} is random, and libtorch draws its numbers",
          describe(*node));
    }
    needs = needs || draws || (is_control_flow(node->op()) && !has_archive);
  }
  return needs;
}

[[noreturn]] void refuse_to_verify(const Error& error) {
  const bool lacks_op = std::string_view(error.what()).find("no such op") != std::string_view::npos;
  fail<UnsupportedError>("the graph cannot be verified: {}{}", error.what(),
                         lacks_op ? "\n  help: --plugin loads a library that registers the op; for "
                                    "one that Python registers, use graphopt.compile(verify=True)"
                                  : "");
}

// `sizes` is empty for the examples. The first call at those must run. Any other is left out if
// libtorch fails at it, as when a cache is full, or if the library's guards refuse it. `plain` is
// the reference in libtorch's place, unless it is null.
Difference compare_calls(const Graph& graph, const std::filesystem::path& archive,
                         const graphopt_library* plain, const graphopt_library& library,
                         const std::string& sizes) try {
  const std::unique_ptr<Graph> pinned = graph.clone();
  if (graph.default_dtype != DType::F32) {
    for (Node* node : pinned->nodes()) ops::pin_default_dtype(*node);
  }
  const Trial reference = plain != nullptr  ? try_library(graph, *plain, !archive.empty())
                          : archive.empty() ? try_graph(*pinned)
                                            : try_original(graph, archive);
  const Trial compiled = try_library(graph, library, !archive.empty());
  Difference largest;
  for (int call = 1; call <= kCalls; ++call) {
    Observations expected;
    try {
      expected = reference();
    } catch (const Error&) {
      if (call == 1 && sizes.empty()) throw;
      break;
    }
    Difference difference = largest_difference(expected, compiled());
    if (difference.error <= largest.error) continue;
    largest = std::move(difference);
    if (call > 1) largest.name += fmt::format(" in call {}", call);
    if (!sizes.empty()) largest.name += fmt::format(" at {}", sizes);
  }
  return largest;
} catch (const RefusedSizes& error) {
  if (sizes.empty()) refuse_to_verify(error);
  return {};
} catch (const UnsupportedError& error) {
  refuse_to_verify(error);
} catch (const InputError& error) {
  refuse_to_verify(error);
}

// Returns the error after all the steps, unless it is more than rounding explains.
double judge(const std::function<Difference(size_t)>& difference_after, double usual,
             const std::vector<std::string>& steps, std::string_view reference) {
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
      "{} changes the results:\n  {} differs from {} by a relative error of {:.1e}, and "
      "rounding explains {:.1e}\n"
      "  note: it is rewrite {} of {}, and those before it pass",
      steps[good], first.name, reference, first.error, allowed, bad, steps.size());
}

}  // namespace

double verify_against_torch(const Graph& original, const std::filesystem::path& archive,
                            const std::vector<std::string>& steps,
                            const std::function<std::string(size_t)>& library_after) {
  // The file has no gradients to compare with.
  const std::filesystem::path file = original.has_backward ? "" : archive;
  const bool is_own_reference = needs_library_as_reference(original, !file.empty());
  std::map<size_t, const graphopt_library*> libraries;  // by the count of steps
  const auto library = [&](size_t count) {
    const graphopt_library*& loaded = libraries[count];
    return loaded != nullptr ? loaded : loaded = &load_for_trial(library_after(count));
  };
  const double usual = usual_error(original) * (is_own_reference ? kLeeway : 1);
  double largest = 0;
  const auto verify_at = [&](const Graph& graph, const std::string& sizes) {
    const auto difference_after = [&](size_t count) {
      return compare_calls(graph, file, is_own_reference ? library(0) : nullptr, *library(count),
                           sizes);
    };
    largest = std::max(largest, judge(difference_after, usual, steps,
                                      is_own_reference ? "that without rewrites" : "libtorch's"));
  };
  verify_at(original, "");
  for_other_sizes(original, verify_at);
  return largest;
}

}  // namespace graphopt

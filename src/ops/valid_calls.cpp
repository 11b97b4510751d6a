#include "ops/valid_calls.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "ops/checks.h"
#include "ops/registry.h"

namespace graphopt::ops {
namespace {

// The dtypes of the tensors among the named arguments.
std::vector<DType> dtypes_of(const Call& call, const ParameterNames& names) {
  std::vector<DType> dtypes;
  for (const std::string_view name : names) {
    call.arg(name).for_each_value([&](const Value* v) { dtypes.push_back(v->type().dtype); });
  }
  return dtypes;
}

}  // namespace

DType result_dtype_of(const Call& call) { return call.op().infer(call).at(0).value().dtype; }

CallTest one_dtype(ParameterNames names) {
  return [names = std::move(names)](const Call& call) {
    const std::vector<DType> dtypes = dtypes_of(call, names);
    return std::ranges::adjacent_find(dtypes, std::not_equal_to()) == dtypes.end();
  };
}

CallTest dtype_among(ParameterNames names, std::vector<DType> allowed) {
  return [names = std::move(names), allowed = std::move(allowed)](const Call& call) {
    return std::ranges::all_of(dtypes_of(call, names),
                               [&](DType dtype) { return std::ranges::count(allowed, dtype) > 0; });
  };
}

CallTest all_floats(ParameterNames names) {
  return dtype_among(std::move(names), {DType::F16, DType::BF16, DType::F32, DType::F64});
}

CallTest no_bool(ParameterNames names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::count(dtypes_of(call, names), DType::Bool) == 0 &&
           std::ranges::none_of(names,
                                [&](auto name) { return call.arg(name).template is<bool>(); });
  };
}

CallTest rank_within(const char* name, int lowest, int highest) {
  return [=](const Call& call) {
    return !call.arg(name).is<Value*>() ||
           (call.type(name).rank() >= lowest && call.type(name).rank() <= highest);
  };
}

CallTest number_satisfies(const char* name, bool (*holds)(double)) {
  return [=](const Call& call) {
    return !call.arg(name).is_number() || holds(call.real(name).example());
  };
}

bool number_fits(const Arg& number, DType dtype) {
  if (!number.is_number() || dtype == DType::Bool || !is_native(dtype)) return true;
  if (number.is<Sym>() && dtype == DType::I64) return true;
  const double value = number.to_real().example();
  if (!std::isfinite(value)) return is_float(dtype);
  const auto [lowest, highest] = finite_range(dtype);
  return value <= highest && value >= (lowest == 0 && number.is<Sym>() ? -highest : lowest);
}

CallTest fit_the_result(ParameterNames names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::all_of(names, [&](std::string_view name) {
      return !call.arg(name).is_number() || number_fits(call.arg(name), result_dtype_of(call));
    });
  };
}

CallTest fit_the_arithmetic(ParameterNames names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::all_of(names, [&](std::string_view name) {
      return number_fits(call.arg(name), compute_dtype(result_dtype_of(call)));
    });
  };
}

void restrict_to_valid_calls(OpTable& table, const std::vector<Requirement>& requirements) {
  for (const auto& [ops, test] : requirements) {
    for (const auto name : std::views::split(ops, ' ')) {
      const std::vector<const Op*> overloads =
          table.overloads("aten." + std::string(name.begin(), name.end()));
      invariant(!overloads.empty(), "that a requirement names a built-in op");
      for (const Op* overload : overloads) {
        Op op = *overload;
        op.covers = [test, others = op.covers](const Call& call) {
          return (!others || others(call)) && test(call);
        };
        table.add(std::move(op));
      }
    }
  }
}

}  // namespace graphopt::ops

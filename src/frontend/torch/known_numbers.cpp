#include "frontend/torch/known_numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>

#include "frontend/torch/effects.h"
#include "graphopt/error.h"
#include "ops/torch_ops.h"

namespace graphopt::readers {
namespace {

// The function that an op computes; "" for its first operand itself.
std::optional<std::string_view> function_of(const Call& call) {
  static const std::map<std::string_view, std::string_view> functions = {
      {"add", "add"},
      {"sub", "sub"},
      {"mul", "mul"},
      {"div", "truediv"},
      {"floor_divide", "floordiv"},
      {"remainder", "mod"},
      {"neg", "neg"},
      {"abs", "abs"},
      {"pow", "pow"},
      {"sqrt", "sqrt"},
      {"floor", "floor"},
      {"ceil", "ceil"},
      {"trunc", "trunc"},
      {"minimum", "min"},
      {"maximum", "max"},
      {"clamp_min", "max"},
      {"clamp_max", "min"},
      {"eq", "eq"},
      {"ne", "ne"},
      {"lt", "lt"},
      {"le", "le"},
      {"gt", "gt"},
      {"ge", "ge"},
      {"logical_not", "not"},
      {"rsub", "sub"},
      {"reciprocal", "truediv"},
      {"_to_copy", ""},
      {"clone", ""},
      {"lift_fresh_copy", ""},
      {"scalar_tensor", ""}};
  if (call.op().name_space() != "aten" || (call.has("alpha") && !call.arg("alpha").is_number(1)))
    return std::nullopt;
  std::string_view name = call.op().base_name();
  if (name.ends_with('_')) name.remove_suffix(1);
  return functions.contains(name) ? std::optional(functions.at(name)) : std::nullopt;
}

// Arithmetic in float32, said in the doubles that size expressions have.
class Float32 {
 public:
  explicit Float32(std::optional<Condition>& limits) : limits_(limits) {}

  std::optional<Number> rounded(const Number& number) {
    constexpr int64_t kLargestExactInteger = 1 << 24;
    // Each rounding triples an expression, so this allows a chain of five or six.
    constexpr int kMostAtoms = 256;
    // Veltkamp's splitting by this factor leaves the 24 leading bits of 53, rounded to nearest.
    constexpr double kSplitter = (1 << 29) + 1;
    const std::optional<Number> converted = compute("float", {number});
    if (!converted) return std::nullopt;
    const Real& real = std::get<Real>(*converted);
    if (real.is_constant()) return Real(static_cast<float>(real.example()));
    if (!limits_) limits_ = Condition();
    if (std::abs(real.example()) <= kLargestExactInteger) {
      const Sym whole = to_integer(Atom::Kind::Floor, real);
      if (whole == to_integer(Atom::Kind::Ceil, real)) {
        limits_ = *limits_ && less_equal(max(whole, -whole), kLargestExactInteger);
        return Real(whole);
      }
    }
    int atoms = 0;
    real.visit([&](const Atom& /*atom*/) { ++atoms; });
    if (atoms > kMostAtoms) return std::nullopt;
    const Real scaled = real * kSplitter;
    return scaled - (scaled - real);
  }

  // Whether the function gives a float32 for these float32 operands without any rounding.
  static bool is_exact(std::string_view function, const std::vector<Number>& operands) {
    const auto is_power_of_two = [](const Number& number) {
      const auto* real = std::get_if<Real>(&number);
      int exponent = 0;
      return real != nullptr && real->is_constant() &&
             std::abs(std::frexp(real->example(), &exponent)) == 0.5;
    };
    if (function == "mul") return std::ranges::any_of(operands, is_power_of_two);
    if (function == "truediv") return is_power_of_two(operands.back());
    return function.empty() || is_among(function, "neg abs floor ceil trunc min max");
  }

 private:
  std::optional<Condition>& limits_;
};

// `single` is null for a division in integers or in float64.
std::optional<Number> rounded_quotient(const std::string& mode, const Number& a, const Number& b,
                                       Float32* single) {
  const auto* x = std::get_if<Sym>(&a);
  const auto* y = std::get_if<Sym>(&b);
  if (x != nullptr && y != nullptr && (mode == "floor" || always(less_equal(0, *x) && less(0, *y))))
    return floordiv(*x, *y);
  // PyTorch floors the exact quotient, as in 1 // 0.1 == 9. A double is close enough to that only
  // for operands in float32, or for a whole divisor.
  const double divisor = to_arg(b).value().to_real().example();
  if (mode == "floor" && single == nullptr && divisor != std::trunc(divisor)) return std::nullopt;
  auto quotient = compute("truediv", {a, b});
  if (quotient && mode == "trunc" && single != nullptr) quotient = single->rounded(*quotient);
  return quotient ? compute(mode, {*quotient}) : std::nullopt;
}

std::optional<Number> converted(const Number& number, DType dtype) {
  if (dtype == DType::Bool) return compute("bool", {number});
  if (dtype == DType::I64) return compute("int", {number});
  return dtype == DType::F32 || dtype == DType::F64 ? compute("float", {number}) : std::nullopt;
}

// Whether PyTorch converts the operands to float32 before it computes a result of this dtype.
bool computes_in_float32(const Call& call, DType dtype) {
  bool has_float = false;
  for (const Arg& arg : call.args()) {
    if (arg.is<Value*>() && arg.as<Value*>()->type().dtype == DType::F64) return false;
    has_float = has_float ||
                (arg.is<Value*>() ? arg.as<Value*>()->type().dtype == DType::F32
                                  : arg.is<Real>() && call.graph().default_dtype == DType::F32);
  }
  return dtype == DType::F32 || (dtype == DType::Bool && has_float);
}

template <class T>
T load(const std::string& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

std::optional<Number> first_element(DType dtype, const std::string& bytes) {
  if (dtype == DType::Bool) return constant_truth(bytes.front() != 0);
  if (dtype == DType::I32) return Sym(load<int32_t>(bytes));
  if (dtype == DType::I64) return Sym(load<int64_t>(bytes));
  if (dtype == DType::F32) return Real(load<float>(bytes));
  return dtype == DType::F64 ? std::optional<Number>(Real(load<double>(bytes))) : std::nullopt;
}

}  // namespace

std::optional<KnownNumber> KnownNumbers::of(const Arg& arg) const {
  if (!arg.is<Value*>()) {
    const std::optional<Number> number = to_number(arg);
    return number ? std::optional(KnownNumber{*number}) : std::nullopt;
  }
  const auto found = numbers_.find(arg.as<Value*>()->base());
  const bool is_known = found != numbers_.end() && arg.as<Value*>()->type().rank() == 0;
  return is_known ? std::optional(found->second) : std::nullopt;
}

std::optional<KnownNumber> KnownNumbers::result_of(const Call& call, DType dtype) const {
  const auto function = function_of(call);
  if (!function) return std::nullopt;
  std::optional<Condition> limits;
  Float32 single(limits);
  const bool is_single = computes_in_float32(call, dtype);
  std::vector<Number> operands;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = call.op().schema.parameters[i];
    if ((parameter.type != "Tensor" && parameter.type != "Scalar") || parameter.name == "alpha")
      continue;
    const Arg& arg = call.args()[i];
    const auto known = of(arg);
    if (!known) return std::nullopt;
    if (known->float32_limits) limits = limits.value_or(Condition()) && *known->float32_limits;
    const bool is_converted =
        is_single && (!arg.is<Value*>() || arg.as<Value*>()->type().dtype != DType::F32);
    const std::optional<Number> operand =
        is_converted ? single.rounded(known->number) : known->number;
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  const std::string& name = call.op().name();
  if (name.starts_with("aten.reciprocal")) operands.insert(operands.begin(), Sym(1));
  if (name.starts_with("aten.rsub")) std::swap(operands.front(), operands.back());
  const bool divides = *function == "floordiv" || *function == "mod" || call.has("rounding_mode");
  if (divides && to_arg(operands[1]).value_or(Arg(0)).to_real().example() == 0) return std::nullopt;
  const bool rounds_quotient = call.has("rounding_mode") || *function == "floordiv";
  std::optional<Number> result =
      rounds_quotient
          ? rounded_quotient(
                call.has("rounding_mode") ? call.arg("rounding_mode").as<std::string>() : "floor",
                operands[0], operands[1], is_single ? &single : nullptr)
      : function->empty() ? operands[0]
                          : compute(*function, operands);
  if (result && dtype == DType::F32 && !(is_single && Float32::is_exact(*function, operands)))
    result = single.rounded(*result);
  if (result) result = converted(*result, dtype);
  return result ? std::optional(KnownNumber{*result, limits}) : std::nullopt;
}

std::optional<std::string> KnownNumbers::storage_of(const Graph& graph, Value* value,
                                                    int& budget) const {
  if (written_.contains(value->base()) || !is_dense(value->type()) || --budget < 0)
    return std::nullopt;
  if (value->kind() == Value::Kind::Constant) return *graph.constants()[value->index()].bytes;
  const Node* node = value->producer();
  if (node == nullptr || !node->is_pure() ||
      !std::ranges::all_of(node->result_types(),
                           [](const auto& type) { return !type || is_dense(*type); }))
    return std::nullopt;
  std::deque<std::string> storages;
  std::vector<const std::string*> operands;
  for (Value* operand : node->operands()) {
    std::optional<std::string> storage = storage_of(graph, operand, budget);
    if (!storage) return std::nullopt;
    operands.push_back(&storages.emplace_back(*std::move(storage)));
  }
  return ops::run_in_torch(*node, operands).at(value->index());
}

std::optional<Number> KnownNumbers::evaluate(const Graph& graph, Value* value) const try {
  int budget = 1000;  // of nodes
  const std::optional<std::string> storage = storage_of(graph, value, budget);
  return storage ? first_element(value->type().dtype, *storage) : std::nullopt;
} catch (const UnsupportedError&) {
  return std::nullopt;
}

void KnownNumbers::note_write(const Value* base, const std::optional<KnownNumber>& number) {
  written_.insert(base);
  numbers_.erase(base);
  if (number && base->type().rank() == 0) set(base, *number);
}

void KnownNumbers::note_constant(const Constant& constant) {
  const auto& [value, bytes] = constant;
  if (value->type().rank() != 0) return;
  if (const auto number = first_element(value->type().dtype, *bytes)) set(value, {*number});
}

}  // namespace graphopt::readers

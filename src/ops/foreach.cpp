// The ops that optimizers and gradient clipping apply to lists of tensors. Each is its plain op on
// every item, so that a whole update of one parameter fuses.
#include <algorithm>

#include "ops/formula.h"

namespace graphopt::ops {
namespace {

// `plain` takes the same arguments in the same order, and may have more after them.
void define_for_each(OpTable& table, std::string_view schema, const std::string& plain) {
  const auto on_each_item = [plain](const Operands& x) {
    const Op& op = x.graph().ops().get("aten." + plain);
    const auto is_list = [](const Arg& arg) { return arg.is<Arg::List>(); };
    const size_t count = std::ranges::find_if(x.args(), is_list)->as<Arg::List>().size();
    if (count == 0) fail("the lists are empty");
    std::vector<Value*> results;
    for (size_t item = 0; item < count; ++item) {
      std::vector<Arg> args;
      for (const Arg& arg : x.args()) {
        if (is_list(arg) && arg.as<Arg::List>().size() != count) fail("the lists differ in length");
        args.push_back(is_list(arg) ? arg.as<Arg::List>()[item] : arg);
      }
      while (args.size() < op.schema.parameters.size())
        args.push_back(op.schema.parameters[args.size()].default_value.value());
      results.push_back(x.builder().add(op, std::move(args))->result());
    }
    return results;
  };
  define(table, {fmt::format("_foreach_{} -> Tensor[]", schema)},
         formulas(on_each_item, Strides::OfFormula));
}

std::vector<Value*> norms(const Operands& x) {
  std::vector<Value*> results;
  for (const Arg& item : x.arg("self").as<Arg::List>()) {
    results.push_back(
        x.call("aten.linalg_vector_norm", {item, x.arg("ord")}, {{"dtype", x.arg("dtype")}}));
  }
  return results;
}

}  // namespace

void define_foreach(OpTable& table) {
  const auto add = [&](std::string_view name, std::string_view rest, std::string_view overload) {
    define_for_each(table, fmt::format("{}{}", name, rest), fmt::format("{}{}", name, overload));
  };
  for (const char* name :
       {"abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "neg", "reciprocal",
        "round", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "tanh", "trunc"})
    add(name, "(Tensor[] self)", "");
  for (const std::string_view name : {"add", "sub", "mul", "div"}) {
    const std::string_view alpha = name == "add" || name == "sub" ? ", *, Scalar alpha=1" : "";
    add(name, ".Scalar(Tensor[] self, Scalar scalar)", ".Scalar");
    add(name, ".ScalarList(Tensor[] self, Scalar[] scalars)", ".Scalar");
    add(name, fmt::format(".List(Tensor[] self, Tensor[] other{})", alpha), ".Tensor");
    if (name != "sub")
      add(name, fmt::format(".Tensor(Tensor[] self, Tensor other{})", alpha), ".Tensor");
  }
  for (const auto& [name, plain] : {std::pair<std::string, std::string>("clamp_min", "clamp_min"),
                                    {"clamp_max", "clamp_max"},
                                    {"maximum", "clamp_min"},
                                    {"minimum", "clamp_max"}}) {
    define_for_each(table, name + ".Scalar(Tensor[] self, Scalar scalar)", plain);
    define_for_each(table, name + ".ScalarList(Tensor[] self, Scalar[] scalars)", plain);
    define_for_each(table, name + ".List(Tensor[] self, Tensor[] other)", plain + ".Tensor");
  }
  for (const char* name : {"addcmul", "addcdiv"}) {
    constexpr std::string_view kTensors = "Tensor[] self, Tensor[] tensor1, Tensor[] tensor2";
    add(name, fmt::format(".Scalar({}, Scalar value=1)", kTensors), "");
    add(name, fmt::format(".ScalarList({}, Scalar[] scalars)", kTensors), "");
  }
  add("lerp", ".Scalar(Tensor[] self, Tensor[] tensors1, Scalar weight)", ".Scalar");
  add("lerp", ".ScalarList(Tensor[] self, Tensor[] tensors1, Scalar[] weight)", ".Scalar");
  add("lerp", ".List(Tensor[] self, Tensor[] tensors1, Tensor[] weights)", ".Tensor");
  add("pow", ".Scalar(Tensor[] self, Scalar exponent)", ".Tensor_Scalar");
  add("pow", ".ScalarList(Tensor[] self, Scalar[] exponent)", ".Tensor_Scalar");
  add("pow", ".List(Tensor[] self, Tensor[] exponent)", ".Tensor_Tensor");
  add("pow", ".ScalarAndTensor(Scalar self, Tensor[] exponent)", ".Scalar");
  add("copy", "(Tensor[] self, Tensor[] src, bool non_blocking=False)", "");
  add("zero", "(Tensor[] self)", "");
  define(table,
         {"_foreach_norm.Scalar(Tensor[] self, Scalar ord=2, ScalarType? dtype=None) -> Tensor[]"},
         formulas(norms));
}

}  // namespace graphopt::ops

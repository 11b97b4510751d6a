// The target of acme.target, as a plugin.
#include "graphopt/target.h"

namespace {

using namespace graphopt;

std::string object_unless_doubling(const Call& call, DType dtype, const Shape& small) {
  if (dtype != DType::F32) return "acme computes only in f32";
  const Shape large = call.syms("output_size");
  const Condition doubles = equal(large[0], 2 * small[2]) && equal(large[1], 2 * small[3]);
  const auto is_two = [&](const char* scale) {
    return !call.has(scale) || call.arg(scale).is_number(2);
  };
  if (!doubles.example() || !is_two("scales_h") || !is_two("scales_w")) return "acme only doubles";
  call.require(doubles, "an output of twice the size");
  return "";
}

std::string object_to_forward(const Call& call) {
  return object_unless_doubling(call, call.type("self").dtype, call.type("self").sizes);
}

std::string object_to_backward(const Call& call) {
  return object_unless_doubling(call, call.type("grad_output").dtype, call.syms("input_size"));
}

}  // namespace

extern "C" void graphopt_target(Target& target) {
  target.name = "acme";
  target.base = cpu_target();
  target.forbidden = {"aten._unsafe_index", "aten._unsafe_index_put"};
  target.native = {{.op = "aten.upsample_nearest2d.default",
                    .objection = object_to_forward,
                    .layouts = {{"self", channels_last}},
                    .kernel = "acme::upsample"},
                   {.op = "aten.upsample_nearest2d_backward.default",
                    .objection = object_to_backward,
                    .layouts = {{"grad_output", channels_last}},
                    .kernel = "acme::upsample_backward"}};
}

#include "frontend/torch/synonyms.h"

#include <algorithm>
#include <map>

#include "frontend/torch/composites.h"
#include "frontend/torch/effects.h"
#include "ir/writes.h"
#include "ops/shapes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

using Answer = std::optional<Results>;

std::vector<Arg> first_args(const Call& call, size_t count) {
  return {call.args().begin(), call.args().begin() + static_cast<std::ptrdiff_t>(count)};
}

Answer nothing(Recorder& /*recorder*/, const Call& /*call*/) { return Results(); }
Answer itself(Recorder& /*recorder*/, const Call& call) { return first_args(call, 1); }

Answer item(Recorder& recorder, const Call& call) {
  const Number number = recorder.number_in(call.value("self"));
  if (const auto plain = to_arg(number)) return Results{*plain};
  return Results{recorder.assume(std::get<Condition>(number), "the model branches on its sizes")};
}

// A view that fails may only mean that eager has other strides here.
Answer reshape(Recorder& recorder, const Call& call) {
  Value* self = call.value("self");
  Shape sizes = call.syms(call.op().schema.parameters[1].name);
  if (const auto free = std::ranges::find(sizes, -1); free != sizes.end()) {
    *free = 1;
    *free = floordiv(self->type().numel(), product(sizes));
  }
  const bool fits = product(sizes).example() == self->type().numel().example();
  OpTable& ops = recorder.graph().ops();
  if (!fits || view_strides(self->type(), sizes))
    return recorder.add(ops.get("aten.view"), {self, call.args()[1]});
  const Tag format{Tag::Kind::MemoryFormat, "contiguous_format"};
  return recorder.add(ops.get("aten._unsafe_view"),
                      {recorder.tensor("aten.clone", {self}, {{"memory_format", format}}), sizes});
}

// Without a gradient to compute, libtorch might copy the matrix for each batch.
Answer matmul(Recorder& recorder, const Call& call) {
  const Shape& left = call.type("self").sizes;
  if (left.size() < 3 || call.type("other").rank() != 2) return std::nullopt;
  const Shape batch = ops::part(left, 0, left.size() - 1);
  Value* rows =
      recorder.tensor("aten.reshape", {call.arg("self"), Shape{product(batch), left.back()}});
  return recorder.call("aten._unsafe_view", {recorder.tensor("aten.mm", {rows, call.arg("other")}),
                                             ops::joined(batch, {call.type("other").sizes[1]})});
}

Answer convolution(Recorder& recorder, const Call& call) {
  if (call.has("output_padding")) return recorder.call("aten.convolution", first_args(call, 9));
  return std::nullopt;
}

// native_batch_norm writes to the running statistics, though its schema does not say so.
Answer batch_norm(Recorder& recorder, const Call& call) {
  if (!call.op().schema.find("running_mean")) return std::nullopt;
  const std::vector<Arg> rates = {call.arg("momentum"), call.arg("eps")};
  // Python raises for a single value, whose variance is not defined, but a file has only the op.
  if (Shape others = call.type("input").sizes; call.flag("training") && others.size() >= 2) {
    others.erase(others.begin() + 1);
    if (product(others).example() != 1)
      call.require(not_equal(product(others), 1), "more than one value for each channel");
  }
  if (!call.has("running_mean") && !call.has("running_var")) {
    return recorder.call(
        "aten._native_batch_norm_legit.no_stats",
        ops::joined(ops::joined(first_args(call, 3), {call.arg("training")}), rates));
  }
  if (!call.flag("training")) {
    return recorder.call("aten._native_batch_norm_legit_no_training",
                         ops::joined(first_args(call, 5), rates));
  }
  const Results all =
      recorder.call("aten._native_batch_norm_legit_functional", first_args(call, 8));
  recorder.call("aten.copy_", {call.arg("running_mean"), all[3]});
  recorder.call("aten.copy_", {call.arg("running_var"), all[4]});
  return ops::part(all, 0, 3);
}

Answer dropout(Recorder& recorder, const Call& call) {
  if (!call.flag("train") || call.arg("p").is_number(0)) return std::nullopt;
  return Results{recorder.tensor("aten.native_dropout", first_args(call, 3))};
}

Answer upsample(Recorder& recorder, const Call& call) {
  const Shape& input = call.type("input").sizes;
  const size_t dims = std::max<size_t>(input.size(), 2) - 2;
  Arg::List factors(dims);
  Shape sizes = call.has("output_size") ? call.syms("output_size") : Shape();
  if (call.has("scale_factors")) factors = call.arg("scale_factors").as<Arg::List>();
  if (factors.size() != dims || call.has("output_size") == call.has("scale_factors"))
    fail("{} needs either a size or a factor for each of {} dims", call.op().family(), dims);
  for (size_t d = 0; d < dims && !call.has("output_size"); ++d) {
    const Real factor = factors[d].to_real();
    const auto whole = static_cast<int64_t>(factor.example());
    sizes.push_back(factor == Real(static_cast<double>(whole))
                        ? input[2 + d] * whole
                        : to_integer(Atom::Kind::Trunc, Real(input[2 + d]) * factor));
  }
  std::vector<Arg> args = {call.arg("input"), sizes};
  if (call.has("align_corners")) args.push_back(call.arg("align_corners"));
  return recorder.call(call.op().family(), ops::joined(args, factors));
}

Answer max_pool_on_a_line(Recorder& recorder, const Call& call) {
  std::vector<Arg> args = first_args(call, call.args().size());
  args[0] = recorder.tensor("aten.unsqueeze", {args[0], -2});
  for (size_t i = 1; i < args.size(); ++i) {
    if (args[i].is<Arg::List>() && !args[i].as<Arg::List>().empty())
      args[i] = ops::joined<Arg>({call.op().schema.parameters[i].name == "padding" ? 0 : 1},
                                 args[i].as<Arg::List>());
  }
  Results results = recorder.call("aten.max_pool2d_with_indices", std::move(args));
  results.resize(call.op().schema.results.size());
  for (Arg& result : results) result = recorder.tensor("aten.squeeze.dim", {result, -2});
  return results;
}

// x[mask] = 0 needs no count of the mask.
Answer put_by_mask(Recorder& recorder, const Call& call) {
  const auto& indices = call.arg("indices").as<Arg::List>();
  if (indices.size() != 1 || indices[0].is_none() || call.flag("accumulate") ||
      !call.arg("values").is<Value*>() || call.type("values").rank() != 0 ||
      indices[0].as<Value*>()->type().dtype != DType::Bool)
    return std::nullopt;
  Shape sizes = indices[0].as<Value*>()->type().sizes;
  const Shape& whole = call.type("self").sizes;
  if (sizes.size() > whole.size() || sizes != ops::part(whole, 0, sizes.size()))
    return std::nullopt;
  sizes.resize(whole.size(), 1);
  return recorder.call(
      writes_arguments(call.op()) ? "aten.masked_fill_.Tensor" : "aten.masked_fill.Tensor",
      {call.arg("self"), recorder.tensor("aten.reshape", {indices[0], sizes}), call.arg("values")});
}

void require_own(const Recorder& recorder, const Call& call, const Value* value) {
  if (!recorder.outlasts_call(value)) return;
  fail<UnsupportedError>(
      "{} changes the sizes, the strides or the storage of an input or a stored tensor\n"
      "  help: make a view, or change its elements with copy_",
      short_op_name(call.op()));
}

// A resized tensor keeps its storage if that is large enough, but here it gets a new one.
void require_resizable(const Recorder& recorder, const Call& call, Value* value) {
  require_own(recorder, call, value);
  if (value->base() != value || std::ranges::any_of(value->users(), &Node::is_view))
    fail<UnsupportedError>("{} resizes a tensor that shares its storage", short_op_name(call.op()));
}

// The tensor goes on as a view of what it was.
Answer view_in_place(Recorder& recorder, const Call& call) {
  require_own(recorder, call, call.value("self"));
  std::string name = call.op().name();
  name.erase(call.op().family().size() - 1, 1);  // the underscore that marks it as in place
  return recorder.call(name == "aten.transpose.default" ? "aten.transpose.int" : name,
                       first_args(call, call.args().size()));
}

Answer detach_in_place(Recorder& recorder, const Call& call) {
  return (recorder.outlasts_call(call.value("self")) ? itself : view_in_place)(recorder, call);
}

Answer resize(Recorder& recorder, const Call& call) {
  const Shape sizes = call.has("size") ? call.syms("size") : call.type("the_template").sizes;
  const bool is_same = call.type("self").sizes == sizes;
  if (is_same && !call.has("memory_format")) return itself(recorder, call);
  require_resizable(recorder, call, call.value("self"));
  if (call.type("self").numel() != 0) {
    fail<UnsupportedError>(
        "a tensor that has elements is resized in place\n  help: use reshape, or a new tensor");
  }
  return recorder.call("aten.empty.memory_format", {sizes},
                       {{"dtype", call.type("self").dtype},
                        {"device", Tag{Tag::Kind::Device, call.type("self").device}},
                        {"memory_format", call.arg("memory_format")}});
}

// The tensor goes on as a view of the source.
Answer set(Recorder& recorder, const Call& call) {
  if (call.op().name() != "aten.set_.source_Tensor" ||
      call.type("source").dtype != call.type("self").dtype)
    return std::nullopt;
  require_own(recorder, call, call.value("self"));
  return recorder.call("aten.alias", {call.arg("source")});
}

// Inside the graph this changes no value, so only the caller could notice.
Answer requires_grad(Recorder& recorder, const Call& call) {
  const Value* self = call.value("self");
  if (call.flag("requires_grad") && self->kind() == Value::Kind::Input &&
      recorder.graph().inputs()[self->index()].role == Input::Role::Argument) {
    fail<UnsupportedError>(
        "the model makes an input require a gradient\n  help: to train, capture the model with "
        "graphopt.export");
  }
  return (call.flag("requires_grad") ? itself : detach_in_place)(recorder, call);
}

bool is_out(const Parameter& parameter) {
  return parameter.is_written && parameter.is_keyword_only;
}

Answer into_out(Recorder& recorder, const Call& call) {
  const std::vector<Parameter>& parameters = call.op().schema.parameters;
  const size_t first_out = std::ranges::find_if(parameters, is_out) - parameters.begin();
  const std::string functional = overload_without_out(call.op());
  if (functional.empty()) fail<UnsupportedError>("{} with out=", call.op().family());
  Results results = recorder.call(functional, first_args(call, first_out));
  const std::vector<Value*> outs = written_operands(call);
  for (size_t i = 0; i < outs.size(); ++i) {
    const TensorType& type = outs[i]->type();
    if (type.sizes == results.at(i).as<Value*>()->type().sizes) {
      results[i] = recorder.tensor("aten.copy_", {outs[i], results[i]});
    } else {
      require_resizable(recorder, call, outs[i]);
      results[i] = recorder.tensor("aten._to_copy", {results[i]}, {{"dtype", type.dtype}});
    }
  }
  return results;
}

}  // namespace

std::optional<Results> respell(Recorder& recorder, const Call& call, bool is_kept) {
  static const std::map<std::string_view, Answer (*)(Recorder&, const Call&)> by_family = {
      {"aten._assert_tensor_metadata", nothing},
      {"aten._convolution", convolution},
      {"aten._local_scalar_dense", item},
      {"aten._native_batch_norm_legit", batch_norm},
      {"aten._reshape_alias", reshape},
      {"aten.as_strided_", view_in_place},
      {"aten.detach_", detach_in_place},
      {"aten.dropout", dropout},
      {"aten.index_put", put_by_mask},
      {"aten.index_put_", put_by_mask},
      {"aten.max_pool1d", max_pool_on_a_line},
      {"aten.max_pool1d_with_indices", max_pool_on_a_line},
      {"aten.native_batch_norm", batch_norm},
      {"aten.requires_grad_", requires_grad},
      {"aten.reshape", reshape},
      {"aten.resize_", resize},
      {"aten.resize_as_", resize},
      {"aten.set_", set},
      {"aten.squeeze_", view_in_place},
      {"aten.sym_constrain_range", nothing},
      {"aten.sym_constrain_range_for_size", nothing},
      {"aten.t_", view_in_place},
      {"aten.transpose_", view_in_place},
      {"aten.unsqueeze_", view_in_place}};
  const Op& op = call.op();
  if (op.name_space() != "aten") return std::nullopt;
  if (std::ranges::any_of(op.schema.parameters, is_out)) return into_out(recorder, call);
  if (op.name() == "aten.view.default") return reshape(recorder, call);
  if (op.name() == "aten.matmul.default" && !is_kept) return matmul(recorder, call);
  if (op.overload() == "vec" && call.has("input")) return upsample(recorder, call);
  const auto found = by_family.find(op.family());
  return found != by_family.end() ? found->second(recorder, call) : std::nullopt;
}

}  // namespace graphopt::readers

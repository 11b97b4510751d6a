#include "frontend/late_sizes.h"

#include <algorithm>

#include "support/format.h"

namespace graphopt {
namespace {

bool is_mask(const Arg& index) {
  return index.is<Value*>() && (index.as<Value*>()->type().dtype == DType::Bool ||
                                index.as<Value*>()->type().dtype == DType::U8);
}

Value* as_recorded(Builder& builder, Value* value, const Types& recorded) {
  if (recorded.empty()) return value;
  if (recorded.size() != 1 || !recorded[0]) fail("it has one result");
  return value->type() == *recorded[0] ? value : builder.copy_as(value, *recorded[0]);
}

// Runs one of the unique ops a first time, for each element's place among the distinct ones.
void count_distinct(Builder& builder, const Call& call, const Sym& symbol, Phase phase) {
  const TensorType& self = call.type("self");
  const Shape sizes = call.has("dim") && self.rank() > 0
                          ? Shape{self.sizes[call.dim("dim", self.rank())]}
                          : self.sizes;
  std::vector<Arg> args(call.args().begin(), call.args().end());
  const std::vector<Parameter>& parameters = call.op().schema.parameters;
  args.at(std::ranges::find(parameters, "return_inverse", &Parameter::name) - parameters.begin()) =
      true;
  Types types(call.op().schema.results.size());
  types.at(1) = contiguous_type(DType::I64, sizes);
  Value* places =
      add_recorded(call.graph(), call.op(), std::move(args), types, phase).first->result(1);
  Value* padded = builder.call("aten.constant_pad_nd",
                               {builder.reshape(places, {product(sizes)}), Shape{1, 0}, -1});
  builder.add("graphopt.bind_size",
              {builder.call("aten.add.Scalar", {builder.call("aten.amax", {padded}), 1}), symbol,
               product(sizes)});
}

}  // namespace

void LateSizes::bind(Builder& builder, const Call& call, const Sym& symbol, Phase phase) {
  const std::string& name = call.op().name();
  const auto unlimited = [&](Value* value) {
    builder.add(
        "graphopt.bind_size",
        {builder.reshape(builder.call("aten._to_copy", {value}, {{"dtype", DType::I64}}), {}),
         symbol});
  };
  if (name == "aten._local_scalar_dense.default") return unlimited(call.value("self"));
  if (name == "aten.repeat_interleave.Tensor")
    return unlimited(builder.call("aten.sum", {call.arg("repeats")}));
  if (name == "aten.nonzero.default")
    return count(builder, call.value("self"), call.type("self").sizes, symbol);
  if (name.starts_with("aten._unique") || name.starts_with("aten.unique_"))
    return count_distinct(builder, call, symbol, phase);
  if (name == "aten.masked_select.default") {
    const std::vector<Arg> operands = {call.arg("self"), call.arg("mask")};
    const Types both = infer({call.graph(), call.graph().ops().get("aten.eq.Tensor"), operands});
    return count(builder, call.value("mask"), both.at(0).value().sizes, symbol);
  }
  if (name == "aten.index.Tensor") {
    const auto& indices = call.arg("indices").as<Arg::List>();
    const auto mask = std::ranges::find_if(indices, is_mask);
    if (mask != indices.end())
      return count(builder, mask->as<Value*>(), mask->as<Value*>()->type().sizes, symbol);
  }
  fail<UnsupportedError>("a size that {} finds in the data is not supported",
                         short_op_name(call.op()));
}

// Each nonzero element writes its position to the place of its rank, and the others to a spare one.
void LateSizes::count(Builder& builder, Value* mask, const Shape& sizes, const Sym& symbol) {
  const Sym total = product(sizes);
  Value* is_set = builder.call(
      "aten.ne.Scalar", {builder.reshape(builder.call("aten.expand", {mask, sizes}), {total}), 0});
  builder.add("graphopt.bind_size", {builder.call("aten.sum", {is_set}), symbol, total});
  Value* ranks = builder.call("aten.sub.Scalar", {builder.call("aten.cumsum", {is_set, 0}), 1});
  Value* places = builder.call("aten.masked_fill.Scalar",
                               {ranks, builder.call("aten.logical_not", {is_set}), symbol});
  Value* slots = builder.call("aten.new_zeros", {ranks, Shape{symbol + 1}});
  Value* filled =
      builder.call("aten.scatter.src", {slots, 0, places, builder.call("aten.arange", {total})});
  Value* rest = builder.call("aten.slice.Tensor", {filled, 0, 0, symbol});
  Arg::List& indices = indices_[mask] = Arg::List(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 1;) {
    const Sym divisor = max(sizes[dim], 1);
    indices[dim] = builder.call("aten.remainder.Scalar", {rest, divisor});
    rest = builder.call("aten.floor_divide", {rest, divisor});
  }
  if (!sizes.empty()) indices[0] = rest;
}

std::optional<std::vector<Value*>> LateSizes::without_masks(Builder& builder, const Call& call,
                                                            const Types& recorded) {
  const std::string& name = call.op().name();
  if (name == "aten._local_scalar_dense.default") return std::vector<Value*>();
  const auto indices_of = [&](const Arg& mask) -> const Arg::List* {
    const auto found = mask.is<Value*>() ? indices_.find(mask.as<Value*>()) : indices_.end();
    const bool fits = found != indices_.end() && !found->second.empty() &&
                      std::ssize(found->second) == found->first->type().rank();
    return fits ? &found->second : nullptr;
  };
  Value* result = nullptr;
  if (indices_.empty()) return std::nullopt;
  if (name == "aten.nonzero.default" && indices_of(call.arg("self")) != nullptr) {
    result = builder.call("aten.stack", {*indices_of(call.arg("self")), 1});
  } else if (name == "aten.masked_select.default" && indices_of(call.arg("mask")) != nullptr &&
             call.type("mask").sizes == call.type("self").sizes) {
    result = builder.call("aten.index.Tensor", {call.arg("self"), *indices_of(call.arg("mask"))});
  } else if (name == "aten.index.Tensor" || name == "aten.index_put.default") {
    Arg::List indices;
    for (const Arg& index : call.arg("indices").as<Arg::List>()) {
      if (is_mask(index) && indices_of(index) == nullptr) return std::nullopt;
      const Arg::List spelled = is_mask(index) ? *indices_of(index) : Arg::List{index};
      indices.insert(indices.end(), spelled.begin(), spelled.end());
    }
    if (indices == call.arg("indices").as<Arg::List>()) return std::nullopt;
    std::vector<Arg> args(call.args().begin(), call.args().end());
    args[1] = std::move(indices);
    result = builder.add(call.op(), std::move(args))->result();
  }
  if (result == nullptr) return std::nullopt;
  return std::vector{as_recorded(builder, result, recorded)};
}

}  // namespace graphopt

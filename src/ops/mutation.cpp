// Updates of a tensor through a view.
#include "ops/mutation.h"

#include "ir/writes.h"
#include "ops/expansion.h"
#include "ops/registry.h"

namespace graphopt::ops {
namespace {

// The part of "self" that as_strided_scatter replaces.
TensorType scattered_place(const Call& call) {
  const Op& view = call.graph().ops().get("aten.as_strided");
  const std::vector<Arg> args = {call.arg("self"), call.arg("size"), call.arg("stride"),
                                 call.arg("storage_offset")};
  return infer({call.graph(), view, args}).at(0).value();
}

Strided view_of(const Strided& storage, const TensorType& whole, TensorType place) {
  place.offset = place.offset - whole.offset;
  return {storage.buffer, std::move(place)};
}

Types infer_strided_scatter(const Call& call) {
  const TensorType& self = call.type("self");
  const TensorType place = scattered_place(call);
  require_same_sizes(call, place.sizes, call.type("src").sizes);
  const Condition is_inside =
      less_equal(self.offset, place.offset) &&
      less_equal(place.offset + storage_span(place), self.offset + storage_span(self));
  if (!is_inside.example() || may_overlap(self) || may_overlap(place)) {
    fail<UnsupportedError>("a write outside its tensor, or to elements that overlap");
  }
  call.require(is_inside, "to stay inside its tensor");
  return {self};
}

void lower_strided_scatter(Lowering& lowering, const Node& node) {
  if (lowering.has_memory(node.result())) return;  // The op that made "src" wrote it in its place.
  const Call call = node.call();
  const Strided storage = lowering.copy_for_update(node.result(), call.value("self"));
  lowering.store(view_of(storage, call.type("self"), scattered_place(call)),
                 [&](const Index& index) {
                   return cast(lowering.read(call.value("src"), index), storage.type.dtype);
                 });
}

// The node that puts `value` where `operand` lies, if that is all that happens to it.
const Node* write_back(const Value& value, const Value& operand) {
  if (value.users().size() != 1 || !value.exits().empty()) return nullptr;
  const Node* user = value.users()[0];
  const bool is_scatter = user->op().name() == "aten.as_strided_scatter.default" &&
                          !user->is_opaque && user->phase == value.phase() &&
                          user->call().value("src") == &value;
  return is_scatter && scattered_place(user->call()) == operand.type() ? user : nullptr;
}

// Where each element of a view lies in the flat storage.
Var addresses(const Operands& x, const Sym& span, const TensorType& view, const Sym& start) {
  return x.arange(span)("aten.as_strided", {view.sizes, view.strides, view.offset - start});
}

std::vector<Value*> expand_strided_scatter(const Operands& x) {
  const TensorType& self = x.type("self");
  const TensorType place{self.dtype, x.syms("size"), x.syms("stride"),
                         x.has("storage_offset") ? x.sym("storage_offset") : self.offset};
  const Sym span = storage_span(self);
  const Var storage = x["self"]("aten.as_strided", {Shape{span}, Shape{1}, self.offset});
  const Var updated = storage("aten.index_put", {Arg::List{addresses(x, span, place, self.offset)},
                                                 x["src"].to(self.dtype)});
  return {updated("aten.as_strided", {self.sizes, self.strides, 0})};
}

// libtorch's formula gives "self" the gradient of the elements that were replaced, not of the rest.
std::vector<Value*> derive_strided_scatter(Builder& builder, const Derivation& derivation) {
  const Call call = derivation.node.call();
  TensorType whole = call.type("self");
  const TensorType place = scattered_place(call);
  const Sym start = place.offset - std::exchange(whole.offset, 0);
  const auto zeros = [&](const Shape& sizes) {
    return Var(builder, builder.call("aten.new_zeros", {derivation.tangents[0], sizes}));
  };
  const Var laid_out =
      is_dense(whole)
          ? Var(builder, builder.copy_as(derivation.tangents[0], whole))
          : zeros({storage_span(whole)})("aten.as_strided_scatter",
                                         {derivation.tangents[0], whole.sizes, whole.strides, 0});
  const Var rest =
      laid_out("aten.as_strided_scatter", {zeros(place.sizes), place.sizes, place.strides, start});
  return {is_dense(whole) ? rest : rest("aten.as_strided", {whole.sizes, whole.strides, 0}),
          laid_out("aten.as_strided", {place.sizes, place.strides, start})("aten.clone")};
}

}  // namespace

std::vector<Strided> place_written_operands(Lowering& lowering, const Node& node) {
  const std::vector<Value*> written = written_operands(node.call());
  // By the result of a write back: the tensor that it updates, and the copy of that.
  std::map<const Value*, std::pair<Value*, Strided>> updates;
  std::vector<Strided> places;
  for (Value* operand : written) {
    const Value* result = node.result(node.results().size() - written.size() + places.size());
    const Node* scatter = write_back(*result, *operand);
    Value* target = scatter != nullptr ? scatter->call().value("self") : nullptr;
    const auto earlier = updates.find(target);
    const bool continues =
        earlier != updates.end() && target->users().size() == 1 && target->exits().empty();
    Value* whole = continues ? earlier->second.first : target;
    if (whole == nullptr || whole->base() != operand->base()) {
      places.push_back(lowering.copy_for_update(result, operand));
      continue;
    }
    const Strided storage =
        continues ? earlier->second.second : lowering.copy_for_update(scatter->result(), whole);
    updates[scatter->result()] = {whole, storage};
    places.push_back(view_of(storage, whole->type(), operand->type()));
    lowering.set_memory(scatter->result(), storage);
    lowering.set_memory(result, places.back());
  }
  return places;
}

void define_mutation(OpTable& table) {
  Op scatter = {.traits = {.reduction = true},
                .infer = infer_strided_scatter,
                .lower = lower_strided_scatter};
  scatter.derive = derive_strided_scatter;
  define(table,
         {"as_strided_scatter(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, SymInt? "
          "storage_offset=None)"},
         expanding(scatter, expand_strided_scatter));
}

}  // namespace graphopt::ops

// Ops that put their operands' elements in new places.
#include <algorithm>

#include "ops/expansion.h"
#include "ops/gathered.h"
#include "ops/pointwise.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

// A 1-dim empty tensor may stand among tensors of any rank.
std::vector<Value*> concatenated(const Call& call) {
  std::vector<Value*> values;
  for (const Arg& element : call.arg("tensors").as<Arg::List>())
    values.push_back(element.as<Value*>());
  if (values.empty()) fail("there is nothing to concatenate");
  Value* first = values.front();
  std::erase_if(values, [](const Value* value) { return value->type().sizes == Shape{0}; });
  return values.empty() ? std::vector{first} : values;
}

TensorType cat_type(const Call& call) {
  const std::vector<Value*> values = concatenated(call);
  const TensorType& first = values.front()->type();
  require_rank(first, 1, std::max(first.rank(), 1));
  const int dim = first.sizes == Shape{0} ? 0 : call.dim("dim", first.rank());
  DimOrder order = suggested_order(first);
  Sym length;
  for (const Value* value : values) {
    const TensorType& type = value->type();
    require_rank(type, first.rank(), first.rank());
    require_same_sizes(call, replaced<Sym>(first.sizes, dim, 0), replaced<Sym>(type.sizes, dim, 0));
    length = length + type.sizes[dim];
    if (suggested_order(type) != order) order = row_major(first.rank());
  }
  return dense_type(result_dtype(call.arg("tensors").as<Arg::List>()),
                    replaced(first.sizes, dim, length), order);
}

Expr cat_element(Lowering& lowering, const Node& node, const Index& index) {
  const TensorType& type = node.result()->type();
  const int dim = node.call().dim("dim", type.rank());
  Expr element = zero_of(node);
  Sym start;
  for (const Value* value : concatenated(node.call())) {
    const Sym within = index[dim] - start;
    const Sym& length = value->type().sizes[dim];
    if (length == 0) continue;
    element = lowering.guarded(
        in_range(within, length),
        [&] { return cast(lowering.read(value, replaced(index, dim, within)), type.dtype); },
        element);
    start = start + length;
  }
  return element;
}

// Choosing among many operands at every element is slow, so then each is stored in its place.
void lower_cat(Lowering& lowering, const Node& node) {
  constexpr size_t kMostChoices = 4;
  const std::vector<Value*> values = concatenated(node.call());
  if (values.size() <= kMostChoices) {
    return lowering.define(node.result(),
                           [&](const Index& index) { return cat_element(lowering, node, index); });
  }
  Strided place = lowering.allocate(node.result());
  const int dim = node.call().dim("dim", place.type.rank());
  for (const Value* value : values) {
    place.type.sizes[dim] = value->type().sizes[dim];
    lowering.store(place, [&](const Index& index) {
      return cast(lowering.read(value, index), place.type.dtype);
    });
    place.type.offset = place.type.offset + place.type.sizes[dim] * place.type.strides[dim];
  }
}

std::vector<Value*> decompose_stack(Builder& builder, const Call& call) {
  Arg::List slices;
  for (const Arg& element : call.arg("tensors").as<Arg::List>()) {
    slices.emplace_back(builder.call("aten.unsqueeze", {element, call.arg("dim")}));
  }
  return {builder.call("aten.cat", {slices, call.arg("dim")})};
}

Types infer_stack(const Call& call) {
  const auto& tensors = call.arg("tensors").as<Arg::List>();
  if (tensors.empty()) fail("there is nothing to stack");
  Shape sizes = tensors.front().as<Value*>()->type().sizes;
  for (const Arg& element : tensors)
    require_same_sizes(call, sizes, element.as<Value*>()->type().sizes);
  sizes.insert(sizes.begin() + call.dim("dim", static_cast<int>(sizes.size()) + 1),
               std::ssize(tensors));
  return {contiguous_type(result_dtype(tensors), sizes)};
}

// Padding is given in pairs, from the last dim backwards.
Sym padding(const Shape& pairs, int rank, int dim, int side) {
  const size_t at = 2 * (rank - 1 - dim) + side;
  return at < pairs.size() ? pairs[at] : 0;
}

TensorType padded_type(const Call& call) {
  const TensorType& source = call.type("self");
  const Shape pairs = call.syms(call.has("pad") ? "pad" : "padding");
  if (pairs.size() % 2 != 0 || pairs.size() > 2 * source.sizes.size()) {
    fail("{} amounts cannot pad {}", pairs.size(), source);
  }
  Shape sizes = source.sizes;
  for (int dim = 0; dim < source.rank(); ++dim) {
    sizes[dim] =
        sizes[dim] + padding(pairs, source.rank(), dim, 0) + padding(pairs, source.rank(), dim, 1);
    call.require(less_equal(0, sizes[dim]), "sizes that are not negative");
  }
  return dense_type(source.dtype, sizes, suggested_order(source));
}

Index unpadded(const Shape& pairs, Index index) {
  const int rank = static_cast<int>(index.size());
  for (int dim = 0; dim < rank; ++dim) index[dim] = index[dim] - padding(pairs, rank, dim, 0);
  return index;
}

Expr constant_pad_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  const TensorType& source = call.type("self");
  const Index within = unpadded(call.syms("pad"), index);
  Condition is_inside;
  for (int dim = 0; dim < source.rank(); ++dim) {
    if (within[dim] != index[dim] || source.sizes[dim] != node.result()->type().sizes[dim]) {
      is_inside = is_inside && in_range(within[dim], source.sizes[dim]);
    }
  }
  const Expr fill = cast(lowering.read_broadcast(call.arg("value"), {}, {}), source.dtype);
  return lowering.guarded(
      is_inside, [&] { return lowering.read(call.value("self"), within); }, fill);
}

TensorType edge_padded_type(const Call& call, bool reflects) {
  TensorType padded = padded_type(call);
  const Shape pairs = call.syms("padding");
  for (size_t i = 0; i < pairs.size(); ++i) {
    call.require(less(reflects ? pairs[i] : 0, call.type("self").sizes.rbegin()[i / 2]),
                 "elements to pad with");
  }
  return padded;
}

Index edge_source(const Call& call, bool reflects, const Index& index) {
  const Shape pairs = call.syms("padding");
  const Shape& sizes = call.type("self").sizes;
  Index within = unpadded(pairs, index);
  for (size_t dim = sizes.size() - pairs.size() / 2; dim < sizes.size(); ++dim) {
    const Sym last = sizes[dim] - 1;
    const Sym raised = max(within[dim], reflects ? -within[dim] : 0);
    within[dim] = min(raised, reflects ? 2 * last - raised : last);
  }
  return within;
}

Op edge_pad(bool reflects) {
  return gathered([=](const Call& call) { return edge_padded_type(call, reflects); },
                  [=](Lowering& lowering, const Node& node, const Index& index) {
                    return lowering.read(node.call().value("self"),
                                         edge_source(node.call(), reflects, index));
                  });
}

// slice_scatter and select_scatter put "src" into "self"; their gradients put it into zeros.
struct Placement {
  Value* part;
  Shape sizes;
  int dim;
  SliceRange range;
  bool selects;
};

Placement placement(const Call& call) {
  Shape sizes = call.has("self") ? call.type("self").sizes : call.syms("input_sizes");
  if (sizes.empty()) fail("a 0-dim tensor has no dim to index");
  const int dim = call.dim("dim", static_cast<int>(sizes.size()));
  const bool selects = call.has("index");
  const SliceRange range = selects
                               ? SliceRange{wrap_index(call, call.sym("index"), sizes[dim]), 1, 1}
                               : slice_range(call, sizes[dim]);
  return {call.value(call.has("src") ? "src" : "grad_output"), std::move(sizes), dim, range,
          selects};
}

TensorType placed_type(const Call& call) {
  const Placement place = placement(call);
  Shape part_sizes = replaced(place.sizes, place.dim, place.range.length);
  if (place.selects) part_sizes.erase(part_sizes.begin() + place.dim);
  require_same_sizes(call, place.part->type().sizes, part_sizes);
  if (!call.has("self")) return contiguous_type(place.part->type().dtype, place.sizes);
  return type_like(call.type("self"), call.type("self").dtype, {});
}

Expr placed_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  const Placement place = placement(call);
  const auto& [start, length, step] = place.range;
  const Sym distance = index[place.dim] - start;
  Index within = replaced(index, place.dim, floordiv(distance, step));
  if (place.selects) within.erase(within.begin() + place.dim);
  return lowering.guarded(
      in_range(distance, length * step) && equal(mod(distance, step), 0),
      [&] { return cast(lowering.read(place.part, within), node.result()->type().dtype); },
      call.has("self") ? lowering.read(call.value("self"), index) : zero_of(node));
}

// A part of an input that is being updated is stored in its place, which leaves the rest untouched.
void lower_placed(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  if (!call.has("self") || !lowering.is_being_updated(call.value("self"))) {
    return lowering.define(
        node.result(), [&](const Index& index) { return placed_element(lowering, node, index); });
  }
  const Placement place = placement(call);
  Strided target = lowering.copy_for_update(node.result(), call.value("self"));
  TensorType& type = target.type;
  type.offset = place.range.start * type.strides[place.dim];
  type.sizes[place.dim] = place.range.length;
  type.strides[place.dim] = type.strides[place.dim] * place.range.step;
  lowering.store(target, [&](Index index) {
    if (place.selects) index.erase(index.begin() + place.dim);
    return cast(lowering.read(place.part, index), type.dtype);
  });
}

// The index along the diagonal comes last in the gradient.
Expr diagonal_gradient_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  const int rows = call.dim("dim1", static_cast<int>(index.size()));
  const int columns = call.dim("dim2", static_cast<int>(index.size()));
  Index within = joined(index, {index[call.integer("offset") >= 0 ? rows : columns]});
  within.erase(within.begin() + std::max(rows, columns));
  within.erase(within.begin() + std::min(rows, columns));
  return lowering.guarded(
      equal(index[columns] - index[rows], call.sym("offset")),
      [&] { return lowering.read(call.value("grad_output"), within); }, zero_of(node));
}

TensorType diagonal_gradient_type(const Call& call) {
  const TensorType& gradient = call.type("grad_output");
  Shape sizes = call.syms("input_sizes");
  const TensorType type = contiguous_type(gradient.dtype, sizes);
  const int rows = call.dim("dim1", type.rank());
  const int columns = call.dim("dim2", type.rank());
  if (rows == columns) fail("a diagonal needs two dims");
  const int64_t offset = call.integer("offset");
  sizes.push_back(max(min(sizes[rows] + std::min<int64_t>(offset, 0),
                          sizes[columns] - std::max<int64_t>(offset, 0)),
                      0));
  sizes.erase(sizes.begin() + std::max(rows, columns));
  sizes.erase(sizes.begin() + std::min(rows, columns));
  require_same_sizes(call, gradient.sizes, sizes);
  return type;
}

// Each element of the gradient goes back to where its padded copy came from.
Op edge_pad_gradient(bool reflects) {
  return {
      .traits = {.reduction = true},
      .infer = [=](const Call& call) -> Types {
        require_same_sizes(call, call.type("grad_output").sizes,
                           edge_padded_type(call, reflects).sizes);
        return {like_self(call)};
      },
      .covers = first_is_float,
      .lower =
          [=](Lowering& lowering, const Node& node) {
            const Call call = node.call();
            const int rank = call.type("self").rank();
            lowering.scatter(
                node.result(), nullptr,
                {.sizes = call.type("grad_output").sizes,
                 .colliding_dims =
                     dim_range(rank - static_cast<int>(call.syms("padding").size()) / 2, rank),
                 .position = [&](const Index& index) { return edge_source(call, reflects, index); },
                 .value =
                     [&](const Index& index) {
                       return lowering.read(call.value("grad_output"), index);
                     },
                 .combiner = Combiner::Sum});
          }};
}

Expr flip_element(Lowering& lowering, const Node& node, Index index) {
  const Shape& sizes = node.result()->type().sizes;
  for (const int dim : node.call().dims("dims", static_cast<int>(sizes.size()))) {
    if (!sizes.empty()) index[dim] = sizes[dim] - 1 - index[dim];
  }
  return lowering.read(node.call().value("self"), index);
}

Expr roll_element(Lowering& lowering, const Node& node, Index index) {
  const Call call = node.call();
  const Shape& sizes = node.result()->type().sizes;
  const Shape shifts = call.syms("shifts");
  const std::vector<int64_t> dims = call.integers("dims");
  if (shifts.size() != std::max<size_t>(dims.size(), 1)) fail("each dim needs one shift");
  if (dims.empty())
    index = delinearize(mod(linearize(index, sizes) - shifts[0], product(sizes)), sizes);
  for (size_t i = 0; i < dims.size(); ++i) {
    const size_t dim = dims[i] < 0 ? dims[i] + sizes.size() : dims[i];
    if (dim >= sizes.size()) fail("dim {} is out of range", dims[i]);
    index[dim] = mod(index[dim] - shifts[i], sizes[dim]);
  }
  return lowering.read(call.value("self"), index);
}

TensorType repeat_type(const Call& call) {
  const TensorType& source = call.type("self");
  Shape sizes = call.syms("repeats");
  if (std::ssize(sizes) < source.rank())
    fail("{} needs at least {} repeats", source, source.rank());
  for (const Sym& count : sizes)
    call.require(less_equal(0, count), "repeats that are not negative");
  for (int i = 0; i < source.rank(); ++i)
    sizes.rbegin()[i] = sizes.rbegin()[i] * source.sizes.rbegin()[i];
  return contiguous_type(source.dtype, sizes);
}

Expr repeat_element(Lowering& lowering, const Node& node, const Index& index) {
  const Shape& sizes = node.call().type("self").sizes;
  Index within = part(index, index.size() - sizes.size(), index.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) within[dim] = mod(within[dim], sizes[dim]);
  return lowering.read(node.call().value("self"), within);
}

Op triangle(bool lower) {
  const auto type = [](const Call& call) {
    const TensorType& source = call.type("self");
    require_rank(source, 2, std::max(source.rank(), 2));
    return contiguous_type(source.dtype, source.sizes);
  };
  const auto element = [=](Lowering& lowering, const Node& node, const Index& index) {
    const Sym above = index.back() - index.rbegin()[1];
    const Sym& diagonal = node.call().sym("diagonal");
    return select(lowering.holds(lower ? less_equal(above, diagonal) : less_equal(diagonal, above)),
                  lowering.read(node.call().value("self"), index), zero_of(node));
  };
  return expanding(gathered(type, element), [=](const Operands& x) {
    const Var self = x["self"];
    const int last = self.type().rank() - 1;
    const Var above = self.positions(last) - self.positions(last - 1);
    return self.where(above(lower ? "aten.le.Scalar" : "aten.ge.Scalar", {x.arg("diagonal")}), 0);
  });
}

Var expand_roll(const Operands& x) {
  const bool is_flat = x.syms("dims").empty();
  Var rolled = is_flat ? x["self"].reshape({x.type("self").numel()}) : x["self"];
  const Shape shifts = x.syms("shifts");
  for (size_t i = 0; i < shifts.size() && x.type("self").numel() != 0; ++i) {
    const int64_t dim = is_flat ? 0 : x.integers("dims")[i];
    const Sym size = rolled.sizes()[dim < 0 ? dim + rolled.type().rank() : dim];
    rolled = rolled("aten.index_select",
                    {dim, (x.arange(size) - shifts[i])("aten.remainder.Scalar", {size})});
  }
  return rolled.reshape(x.type("self").sizes);
}

Var expand_diagonal_gradient(const Operands& x) {
  const Var whole = zeros_like_result(x);
  const TensorType place =
      whole("aten.diagonal", {x.arg("offset"), x.arg("dim1"), x.arg("dim2")}).type();
  if (place.numel() == 0) return whole;
  return whole("aten.as_strided_scatter",
               {x["grad_output"], place.sizes, place.strides, place.offset});
}

Var expand_slice_gradient(const Operands& x) {
  return zeros_like_result(x)("aten.slice_scatter", {x["grad_output"], x.arg("dim"), x.arg("start"),
                                                     x.arg("end"), x.arg("step")});
}

Var expand_select_gradient(const Operands& x) {
  return zeros_like_result(x)("aten.select_scatter",
                              {x["grad_output"], x.arg("dim"), x.arg("index")});
}

std::vector<Requirement> requirements() {
  return {
      {"reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
       "replication_pad3d",
       no_bool({"self"})},
      {"constant_pad_nd", fit_the_result({"value"})},
      {"reflection_pad1d replication_pad1d", rank_within("self", 2, 3)},
      {"reflection_pad2d replication_pad2d", rank_within("self", 3, 4)},
      {"reflection_pad3d replication_pad3d", rank_within("self", 4, 5)},
  };
}

}  // namespace

void define_movement(OpTable& table) {
  Op cat = gathered(cat_type, cat_element, true);
  cat.lower = lower_cat;
  define(table, {"cat(Tensor[] tensors, int dim=0)"}, cat);
  define(table, {"stack(Tensor[] tensors, int dim=0)"},
         {.traits = {.inserts_dim = true}, .infer = infer_stack, .decompose = decompose_stack});

  Op pad = gathered(padded_type, constant_pad_element, true);
  pad.simplify = [](const Node& node) {
    const Shape pairs = node.call().syms("pad");
    return pairs == Shape(pairs.size()) ? if_same_type(node, "self") : nullptr;
  };
  define(table, {"constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0)"}, pad);
  for (const int dims : {1, 2, 3}) {
    for (const bool reflects : {true, false}) {
      const std::string name =
          fmt::format("{}_pad{}d", reflects ? "reflection" : "replication", dims);
      const std::string parameters = fmt::format("Tensor self, SymInt[{}] padding", 2 * dims);
      define(table, {fmt::format("{}({})", name, parameters)}, edge_pad(reflects));
      define(table, {fmt::format("{}_backward(Tensor grad_output, {})", name, parameters)},
             edge_pad_gradient(reflects));
    }
  }
  define(table,
         {"diagonal_backward(Tensor grad_output, SymInt[] input_sizes, int offset, int dim1, int "
          "dim2)"},
         expanding(gathered(diagonal_gradient_type, diagonal_gradient_element, true),
                   expand_diagonal_gradient));

  Op place = gathered(placed_type, placed_element, true);
  place.lower = lower_placed;
  place.simplify = [](const Node& node) {
    return if_same_type(node, node.call().has("src") ? "src" : "grad_output");
  };
  define(table,
         {"slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, "
          "SymInt step=1)",
          "select_scatter(Tensor self, Tensor src, int dim, SymInt index)"},
         place);
  define(table,
         {"slice_backward(Tensor grad_output, SymInt[] input_sizes, int dim, SymInt start, SymInt "
          "end, SymInt step)"},
         expanding(place, expand_slice_gradient));
  place.traits.inserts_dim = true;
  define(table,
         {"select_backward(Tensor grad_output, SymInt[] input_sizes, int dim, SymInt index)"},
         expanding(place, expand_select_gradient));

  define(table, {"flip(Tensor self, int[] dims)"}, gathered(like_self, flip_element));
  define(table, {"roll(Tensor self, SymInt[1] shifts, int[1] dims=[])"},
         expanding(gathered(like_self, roll_element), expand_roll));
  define(table, {"repeat(Tensor self, SymInt[] repeats)"}, gathered(repeat_type, repeat_element));
  define(table, {"tril(Tensor self, SymInt diagonal=0)"}, triangle(true));
  define(table, {"triu(Tensor self, SymInt diagonal=0)"}, triangle(false));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops

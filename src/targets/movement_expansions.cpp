// Ops that move, count or reduce elements, in terms of Core ATen's.
#include <limits>

#include "ops/formula.h"
#include "targets/expansions.h"

namespace graphopt::targets {
namespace {

using ops::Var;
using X = const ops::Operands&;
using Values = std::vector<Value*>;

TensorType result_type(X x) { return infer(x).at(0).value(); }

Var zeros(X x) {
  const TensorType type = result_type(x);
  return x.call("aten.full", {type.sizes, 0}, {{"dtype", type.dtype}});
}

Values as_other_op(X x, const char* op) {
  return x.builder().add(op, {x.args().begin(), x.args().end()})->results();
}

Values split(X x) {
  Shape lengths;
  const int dim = x.dim("dim", x.type("self").rank());
  for (const auto& type : infer(x)) lengths.push_back(type->sizes[dim]);
  return x.builder().add("aten.split_with_sizes", {x["self"], lengths, dim})->results();
}

Values unbind(X x) {
  Values pieces(infer(x).size());
  for (int i = 0; i < std::ssize(pieces); ++i)
    pieces[i] = x["self"]("aten.select.int", {x.arg("dim"), i});
  return pieces;
}

// Where each element of a view lies in the flat storage.
Var addresses(X x, const Sym& span, const TensorType& view, const Sym& start) {
  return x.arange(span)("aten.as_strided", {view.sizes, view.strides, view.offset - start});
}

Values scatter_strided(X x) {
  const TensorType& self = x.type("self");
  const TensorType place{self.dtype, x.syms("size"), x.syms("stride"),
                         x.has("storage_offset") ? x.sym("storage_offset") : self.offset};
  const Sym span = storage_span(self);
  const Var storage = x["self"]("aten.as_strided", {Shape{span}, Shape{1}, self.offset});
  const Var updated = storage("aten.index_put", {Arg::List{addresses(x, span, place, self.offset)},
                                                 x["src"].to(self.dtype)});
  return {updated("aten.as_strided", {self.sizes, self.strides, 0})};
}

Values triangle(X x) {
  const Var self = x["self"];
  const int last = self.type().rank() - 1;
  const Var distance = self.positions(last) - self.positions(last - 1);
  const char* keeps = x.op().name().starts_with("aten.tril") ? "aten.le.Scalar" : "aten.ge.Scalar";
  return {self.where(distance(keeps, {x.arg("diagonal")}), 0)};
}

Values roll(X x) {
  const bool is_flat = x.syms("dims").empty();
  Var rolled = is_flat ? x["self"].reshape({x.type("self").numel()}) : x["self"];
  const Shape shifts = x.syms("shifts");
  for (size_t i = 0; i < shifts.size() && x.type("self").numel() != 0; ++i) {
    const int64_t dim = is_flat ? 0 : x.integers("dims")[i];
    const Sym size = rolled.sizes()[dim < 0 ? dim + rolled.type().rank() : dim];
    rolled = rolled("aten.index_select",
                    {dim, (x.arange(size) - shifts[i])("aten.remainder.Scalar", {size})});
  }
  return {rolled.reshape(x.type("self").sizes)};
}

Values put_along_dim(X x) {
  if (x.type("self").rank() == 0) return {};
  Arg::List indices(x.dim("dim", x.type("self").rank()));
  indices.emplace_back(x["index"]);
  const bool adds = x.has("alpha");
  const bool scales = adds && !x.arg("alpha").is_number(1);
  return {x["self"]("aten.index_put",
                    {indices, scales ? x["source"] * x.arg("alpha") : x["source"], adds})};
}

Values all(X x) {
  std::vector<Arg> args(x.args().begin(), x.args().end());
  args[0] = x["self"]("aten.logical_not");
  const std::string any = "aten.any" + x.op().name().substr(x.op().name().rfind('.'));
  return {x.call(any, std::move(args))("aten.logical_not")};
}

Values random_like(X x, const char* op, DType dtype) {
  return {x.call(op, {x.type("self").sizes}, {{"dtype", dtype}})};
}

Values upsample(X x) {
  const bool scales = x.has("scales_h") && x.has("scales_w");
  if (x.has("scales_h") != x.has("scales_w")) return {};
  std::vector<Arg> args = {x["self"], scales ? Arg() : x.arg("output_size")};
  if (x.has("align_corners")) args.push_back(x.arg("align_corners"));
  args.push_back(scales ? Arg(Arg::List{x.arg("scales_h"), x.arg("scales_w")}) : Arg());
  const Var result = x.call(x.op().name().substr(0, x.op().name().rfind('.')) + ".vec", args);
  return same_example_shape(result.type(), result_type(x)) ? Values{result} : Values();
}

// What both halves of the fused attention need.
struct Attention {
  Var query, key, value;
  Real scale;

  explicit Attention(X x)
      : query(x.wide("query")),
        key(ungrouped(x, "key")),
        value(ungrouped(x, "value")),
        scale(x.has("scale") ? x.real("scale")
                             : 1.0 / Real(Real::Kind::Sqrt, {Real(query.sizes()[3])})) {}

  static Shape grouped_sizes(X x, const char* name) {
    const Shape& sizes = x.type(name).sizes;
    return {sizes[0], sizes[1], floordiv(x.type("query").sizes[1], sizes[1]), sizes[2], sizes[3]};
  }
  static Var ungrouped(X x, const char* name) {
    const Sym& heads = x.type("query").sizes[1];
    if (x.type(name).sizes[1] == heads) return x.wide(name);
    return x.wide(name)("aten.unsqueeze", {2})("aten.expand", {grouped_sizes(x, name)})
        .reshape(ops::replaced(x.type(name).sizes, 1, heads));
  }
  static Var regrouped(X x, const Var& gradient, const char* name) {
    if (gradient.sizes() == x.type(name).sizes) return gradient;
    return gradient.reshape(grouped_sizes(x, name))("aten.sum.dim_IntList", {2});
  }
  static Var times(const Var& a, const Var& b) { return a("aten.matmul", {b}); }
  static Var flipped(const Var& a) { return a("aten.transpose.int", {2, 3}); }

  static constexpr double kHidden = -std::numeric_limits<double>::infinity();

  [[nodiscard]] Var scores(X x) const {
    const Var all = (times(query, flipped(key)) * scale).plus_optional(x.wide("attn_mask"));
    if (!x.flag("is_causal")) return all;
    return all.where(all.positions(3)("aten.le.Tensor", {all.positions(2)}), kHidden);
  }
};

// A row that is wholly hidden has no weights, and a logsumexp of 0.
Values attention(X x) {
  const Attention a(x);
  const Var scores = a.scores(x);
  const Var peak = scores.amax({3});
  const Var is_seen = differs(peak, Attention::kHidden);
  const Var shift = peak.where(is_seen, 0);
  const Var weights = (scores - shift)("aten.exp");
  const Var total = weights.sum({3}).where(is_seen, 1);
  return {Attention::times(weights / total, a.value),
          (total("aten.log") + shift)("aten.squeeze.dim", {3})};
}

Values attention_backward(X x) {
  const Attention a(x);
  const Var gradient = x.wide("grad_out");
  const Var weights = (a.scores(x) - x["logsumexp"]("aten.unsqueeze", {3}))("aten.exp");
  const Var of_weights = Attention::times(gradient, Attention::flipped(a.value));
  const Var of_scores = weights * (of_weights - (gradient * x.wide("out")).sum({3})) * a.scale;
  return {
      Attention::times(of_scores, a.key),
      Attention::regrouped(x, Attention::times(Attention::flipped(of_scores), a.query), "key"),
      Attention::regrouped(x, Attention::times(Attention::flipped(weights), gradient), "value")};
}

Expansion of(Values (*build)(X), bool is_exact = false) {
  return {[=](Builder& builder, const Call& call) { return build({builder, call}); }, is_exact};
}

}  // namespace

void add_movement_expansions(Expansions& table) {
  table.insert({
      {"aten._scaled_dot_product_flash_attention_for_cpu", of(attention)},
      {"aten._scaled_dot_product_flash_attention_for_cpu_backward", of(attention_backward)},
      {"aten._unsafe_index", of([](X x) { return as_other_op(x, "aten.index.Tensor"); })},
      {"aten._unsafe_index_put", of([](X x) { return as_other_op(x, "aten.index_put"); })},
      {"aten.all", of(all)},
      {"aten.arange", of([](X x) -> Values {
         if (x.has("step")) return {};
         return {x.call("aten.arange.start_step",
                        {x.has("start") ? x.arg("start") : 0, x.arg("end")},
                        {{"dtype", result_type(x).dtype}})};
       })},
      {"aten.as_strided_scatter", of(scatter_strided)},
      {"aten.bernoulli", of([](X x) -> Values {
         const Var draws(x.builder(), random_like(x, "aten.rand", DType::F32)[0]);
         return {draws("aten.lt.Scalar", {x.arg("p")})};
       })},
      {"aten.diagonal_backward", of([](X x) -> Values {
         const Var whole = zeros(x);
         const TensorType place =
             whole("aten.diagonal", {x.arg("offset"), x.arg("dim1"), x.arg("dim2")}).type();
         if (place.numel() == 0) return {whole};
         return {whole("aten.as_strided_scatter",
                       {x["grad_output"], place.sizes, place.strides, place.offset})};
       })},
      {"aten.eye", of([](X x) -> Values {
         const Var shaped = zeros(x);
         return {equals(shaped.positions(0), shaped.positions(1))};
       })},
      {"aten.fill", of([](X x) -> Values { return {x["self"]("aten.copy", {x.arg("value")})}; })},
      {"aten.index_add", of(put_along_dim)},
      {"aten.index_copy", of(put_along_dim)},
      {"aten.lift_fresh_copy", of([](X x) { return as_other_op(x, "aten.clone"); })},
      {"aten.max", of([](X x) { return as_other_op(x, "aten.amax"); })},
      {"aten.min", of([](X x) { return as_other_op(x, "aten.amin"); })},
      {"aten.rand_like", of([](X x) { return random_like(x, "aten.rand", result_type(x).dtype); })},
      {"aten.randn_like",
       of([](X x) { return random_like(x, "aten.randn", result_type(x).dtype); })},
      {"aten.roll", of(roll)},
      {"aten.select_backward", of([](X x) -> Values {
         return {zeros(x)("aten.select_scatter", {x["grad_output"], x.arg("dim"), x.arg("index")})};
       })},
      {"aten.slice_backward", of([](X x) -> Values {
         return {zeros(x)("aten.slice_scatter", {x["grad_output"], x.arg("dim"), x.arg("start"),
                                                 x.arg("end"), x.arg("step")})};
       })},
      {"aten.split", of(split, true)},
      {"aten.sum", of([](X x) -> Values {
         if (x.op().schema.find("dim")) return {};
         return {x["self"]("aten.sum.dim_IntList", {Shape()}, {{"dtype", x.arg("dtype")}})};
       })},
      {"aten.tril", of(triangle)},
      {"aten.triu", of(triangle)},
      {"aten.unbind", of(unbind, true)},
      {"aten.unfold", of(
                          [](X x) -> Values {
                            const TensorType type = result_type(x);
                            return {x["self"]("aten.as_strided", {type.sizes, type.strides})};
                          },
                          true)},
      {"aten.unsafe_split", of(split, true)},
      {"aten.upsample_bilinear2d", of(upsample)},
      {"aten.upsample_nearest2d", of(upsample)},
      {"prims.convert_element_type",
       of([](X x) -> Values { return {x["a"].to(x.arg("dtype").as<DType>())}; })},
      {"prims.iota", of([](X x) -> Values {
         return {x.arange(x.sym("length")) * x.arg("step") + x.arg("start")};
       })},
  });
}

}  // namespace graphopt::targets

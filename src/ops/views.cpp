// Ops whose results share their operand's storage.
#include <algorithm>

#include "ir/sym_growth.h"
#include "ops/expansion.h"
#include "ops/pointwise.h"

namespace graphopt::ops {
namespace {

// A view in which each dim steps along dims of the source. It gives the type and the index map.
class Window {
 public:
  // Starts as a view of the whole source.
  explicit Window(const TensorType& source) : source_(&source), start_(source.rank()) {
    for (int dim = 0; dim < source.rank(); ++dim) {
      dims_.push_back({source.sizes[dim], source.strides[dim], {{dim, 1}}});
    }
  }

  void narrow(int dim, const Sym& start, const Sym& length, const Sym& step = 1) {
    Dim& narrowed = dims_.at(dim);
    for (auto& [along, by] : narrowed.steps) {
      start_[along] = start_[along] + start * by;
      by = by * step;
    }
    narrowed.size = length;
    narrowed.stride = narrowed.stride * step;
  }
  void drop(int dim) { dims_.erase(dims_.begin() + dim); }
  // Every index along the new dim is the same element.
  void insert(int dim, const Sym& size, const Sym& stride) {
    dims_.insert(dims_.begin() + dim, {size, stride, {}});
  }
  // Appends a dim that steps along all of `dims` at once.
  void append_along(const std::vector<int>& dims, const Sym& size) {
    Dim added{size, 0, {}};
    for (const int dim : dims) {
      added.stride = added.stride + source_->strides[dim];
      added.steps.emplace_back(dim, 1);
    }
    dims_.push_back(std::move(added));
  }
  void permute(const std::vector<int>& order) {
    const std::vector<Dim> old = dims_;
    for (size_t i = 0; i < order.size(); ++i) dims_[i] = old[order[i]];
  }
  // The stride that eager gives a dim of size 1 that is put before `dim`.
  [[nodiscard]] Sym stride_before(int dim) const {
    return dim < std::ssize(dims_) ? dims_[dim].size * dims_[dim].stride : 1;
  }

  [[nodiscard]] TensorType type() const {
    TensorType type{.dtype = source_->dtype, .offset = source_->offset};
    for (const Dim& dim : dims_) {
      type.sizes.push_back(dim.size);
      type.strides.push_back(dim.stride);
    }
    for (int dim = 0; dim < source_->rank(); ++dim) {
      type.offset = type.offset + start_[dim] * source_->strides[dim];
    }
    return type;
  }

  Index operator()(const Index& index) const {
    Index position = start_;
    for (size_t dim = 0; dim < dims_.size(); ++dim) {
      for (const auto& [along, by] : dims_[dim].steps)
        position[along] = position[along] + index[dim] * by;
    }
    return position;
  }

 private:
  struct Dim {
    Sym size;
    Sym stride;
    std::vector<std::pair<int, Sym>> steps;
  };

  const TensorType* source_;
  Index start_;
  std::vector<Dim> dims_;
};

using Windows = std::vector<Window>;

Op window_views(const std::function<Windows(const Call&, const TensorType&)>& windows,
                Traits traits = {}) {
  traits.view = true;
  return {.traits = traits,
          .infer =
              [=](const Call& call) {
                Types types;
                for (const Window& window : windows(call, call.type("self")))
                  types.emplace_back(window.type());
                return types;
              },
          .lower =
              [=](Lowering& lowering, const Node& node) {
                const Value* source = node.call().value("self");
                const Windows all = windows(node.call(), source->type());
                for (size_t i = 0; i < all.size(); ++i)
                  lowering.define_view(node.result(i), source, all[i]);
              }};
}

Op window_view(const std::function<void(const Call&, const TensorType&, Window&)>& shape,
               Traits traits = {}) {
  const auto windows = [=](const Call& call, const TensorType& source) {
    Window window(source);
    shape(call, source, window);
    return Windows{window};
  };
  Op op = window_views(windows, traits);
  // Equal types mean the same elements, since the offset and every stride that matters agree.
  op.simplify = [](const Node& node) { return if_same_type(node, "self"); };
  return op;
}

void transpose(const TensorType& source, Window& window, int a, int b) {
  DimOrder order = row_major(source.rank());
  if (!order.empty()) std::swap(order[a], order[b]);
  window.permute(order);
}

void expand(const Call& call, const TensorType& source, Window& window) {
  const Shape sizes = call.syms("size");
  const int added = static_cast<int>(sizes.size()) - source.rank();
  if (added < 0) fail("{} cannot be expanded to {} dims", source, sizes.size());
  for (int dim = source.rank() - 1; dim >= 0; --dim) {
    const Sym& from = source.sizes[dim];
    const Sym& to = sizes[added + dim];
    if (to == -1 || to == from) continue;
    const bool repeats = from == 1 || from.example() != to.example();
    call.require(repeats ? equal(from, 1) && less_equal(0, to) : equal(from, to),
                 "a size to stay or to grow from 1");
    window.narrow(dim, 0, to, repeats ? 0 : 1);
  }
  for (int dim = added - 1; dim >= 0; --dim) {
    call.require(less_equal(0, sizes[dim]), "sizes that are not negative");
    window.insert(0, sizes[dim],
                  sizes[dim] == 1 && source.rank() > 0 ? window.stride_before(0) : 0);
  }
}

void squeeze(const Call& call, const TensorType& source, Window& window) {
  std::vector<int> dims =
      call.has("dim") ? call.dims("dim", source.rank()) : row_major(source.rank());
  if (source.rank() == 0) return;
  std::ranges::sort(dims, std::greater());
  for (const int dim : dims) {
    const Sym& size = source.sizes[dim];
    call.require(size.example() == 1 ? equal(size, 1) : not_equal(size, 1),
                 "the same dims to have size 1");
    if (size.example() == 1) window.drop(dim);
  }
}

void diagonal(const Call& call, const TensorType& source, Window& window) {
  const int rows = call.dim("dim1", source.rank());
  const int columns = call.dim("dim2", source.rank());
  if (rows == columns) fail("a diagonal needs two dims");
  const int64_t offset = call.integer("offset");
  const Sym first_row = std::max<int64_t>(-offset, 0);
  const Sym first_column = std::max<int64_t>(offset, 0);
  const Sym length =
      max(min(source.sizes[rows] - first_row, source.sizes[columns] - first_column), 0);
  if (length != 0) {
    window.narrow(rows, first_row, 1);
    window.narrow(columns, first_column, 1);
  }
  window.append_along({rows, columns}, length);
  window.drop(std::max(rows, columns));
  window.drop(std::min(rows, columns));
}

void unfold(const Call& call, const TensorType& source, Window& window) {
  const int dim = call.dim("dimension", source.rank());
  const Sym& size = call.sym("size");
  const Sym& step = call.sym("step");
  call.require(less_equal(0, size) &&
                   less_equal(size, source.rank() == 0 ? 1 : source.sizes[dim]) && less(0, step),
               "a window that fits");
  if (source.rank() == 0) return window.append_along({}, size);
  window.append_along({dim}, size);
  window.narrow(dim, 0, floordiv(source.sizes[dim] - size, step) + 1, step);
}

int sliced_dim(const Call& call, const TensorType& source) {
  if (source.rank() == 0) fail("a 0-dim tensor has no dim to index");
  return call.dim("dim", source.rank());
}

Windows pieces(const Call& call, const TensorType& source, const Shape& lengths) {
  const int dim = sliced_dim(call, source);
  Windows windows;
  Sym start;
  for (const Sym& length : lengths) {
    call.require(less_equal(0, length), "lengths that are not negative");
    windows.emplace_back(source).narrow(dim, start, length);
    start = start + length;
  }
  call.require(equal(start, source.sizes[dim]), "pieces that add up to the size");
  return windows;
}

Windows split(const Call& call, const TensorType& source, const Sym& length) {
  constexpr int64_t kMostPieces = 1 << 16;
  const Sym& size = source.sizes[sliced_dim(call, source)];
  if (size == 0) return pieces(call, source, {0});
  call.require(less(0, length), "a positive length");
  const int64_t count = ceildiv(size, length).example();
  if (count > kMostPieces) fail<UnsupportedError>("a split into more than {} pieces", kMostPieces);
  call.require(less(length * (count - 1), size) && less_equal(size, length * count),
               "the same number of pieces");
  Shape lengths(std::max<int64_t>(count, 1), length);
  lengths.back() = size - length * (std::ssize(lengths) - 1);
  // Only a size with nested parts is simplified. For a plain polynomial, the last length stays as
  // it is, so that the lengths still add up to exactly `size`.
  if (weight(size) > std::ssize(size.terms())) lengths.back() = tightened(lengths.back());
  return pieces(call, source, lengths);
}

Windows unbind(const Call& call, const TensorType& source) {
  const int dim = sliced_dim(call, source);
  if (source.sizes[dim] == 0) return {};
  Windows windows = split(call, source, 1);
  for (Window& window : windows) window.drop(dim);
  return windows;
}

Types infer_view(const Call& call) {
  const TensorType& source = call.type("self");
  Shape sizes = call.syms("size");
  if (const auto free = std::ranges::find(sizes, -1); free != sizes.end()) {
    *free = 1;
    *free = floordiv(source.numel(), product(sizes));
  }
  for (const Sym& size : sizes) call.require(less_equal(0, size), "sizes that are not negative");
  if (product(sizes).example() != source.numel().example()) {
    fail("{} cannot be viewed as [{}]", source, fmt::join(call.syms("size"), ", "));
  }
  call.require(equal(product(sizes), source.numel()), "the number of elements to stay the same");
  auto strides = view_strides(source, sizes);
  if (!strides) fail("the strides of {} allow no view as [{}]", source, fmt::join(sizes, ", "));
  return {TensorType{source.dtype, sizes, *std::move(strides), source.offset}};
}

void lower_view(Lowering& lowering, const Node& node) {
  const Value* source = node.call().value("self");
  lowering.define_view(node.result(), source, [source, &node](const Index& index) {
    // Dims that the view leaves alone keep their indices. Only those between them are recomputed.
    const Shape& from = source->type().sizes;
    const Shape& to = node.result()->type().sizes;
    const size_t front = std::ranges::mismatch(from, to).in1 - from.begin();
    size_t back = 0;
    while (front + back < std::min(from.size(), to.size()) &&
           from.rbegin()[back] == to.rbegin()[back])
      ++back;
    const Sym position =
        linearize(part(index, front, to.size() - back), part(to, front, to.size() - back));
    const Index middle = delinearize(position, part(from, front, from.size() - back));
    return joined(joined(part(index, 0, front), middle), part(index, to.size() - back, to.size()));
  });
}

Types infer_as_strided(const Call& call) {
  const TensorType& source = call.type("self");
  const TensorType type{source.dtype, call.syms("size"), call.syms("stride"),
                        call.has("storage_offset") ? call.sym("storage_offset") : source.offset};
  if (type.sizes.size() != type.strides.size()) fail("the sizes and strides differ in number");
  const auto end = [](const TensorType& tensor) {
    Sym last = tensor.offset;
    for (int dim = 0; dim < tensor.rank(); ++dim)
      last = last + (tensor.sizes[dim] - 1) * tensor.strides[dim];
    return last;
  };
  if (type.numel() == 0) return {type};
  for (int dim = 0; dim < type.rank(); ++dim) {
    call.require(less_equal(0, type.sizes[dim]) && less_equal(0, type.strides[dim]),
                 "sizes and strides that are not negative");
  }
  const TensorType& base = call.value("self")->base()->type();
  const Condition is_inside =
      less_equal(base.offset, type.offset) && less_equal(end(type), end(base));
  if (!is_inside.example())
    fail<UnsupportedError>("as_strided reaches outside the tensor that it views");
  call.require(is_inside, "to stay inside the tensor that it views");
  return {type};
}

Value* expand_as_view(const Operands& x) { return x["self"]("aten.view", {result_type(x).sizes}); }

Value* expand_as_permute(const Operands& x) {
  const int rank = x.type("self").rank();
  DimOrder order = row_major(rank);
  if (rank > 1) {
    std::swap(order[x.has("dim0") ? x.dim("dim0", rank) : 0],
              order[x.has("dim1") ? x.dim("dim1", rank) : 1]);
  }
  return x["self"]("aten.permute", {order});
}

Value* expand_as_strided(const Operands& x) {
  const TensorType type = result_type(x);
  return x["self"]("aten.as_strided", {type.sizes, type.strides});
}

std::vector<Value*> expand_split(const Operands& x) {
  Shape lengths;
  const int dim = x.dim("dim", x.type("self").rank());
  for (const auto& type : infer(x)) lengths.push_back(type->sizes[dim]);
  return x.builder().add("aten.split_with_sizes", {x["self"], lengths, dim})->results();
}

std::vector<Value*> expand_unbind(const Operands& x) {
  std::vector<Value*> pieces(infer(x).size());
  for (int i = 0; i < std::ssize(pieces); ++i)
    pieces[i] = x["self"]("aten.select.int", {x.arg("dim"), i});
  return pieces;
}

}  // namespace

void define_views(OpTable& table) {
  using Source = const TensorType&;
  const auto whole = [](const Call&, Source, Window&) {};
  define(table, {"alias(Tensor(a) self)"},
         expanding_exactly(window_view(whole, {.may_be_identity = true}), expand_as_view));
  define(table, {"detach(Tensor(a) self)"},
         expanding_exactly(window_view(whole, {.detaches = true}), expand_as_view));
  define(table, {"lift_fresh(Tensor(a) self)"},
         expanding_exactly(window_view(whole), expand_as_view));

  const auto transpose_matrix = [](const Call&, Source source, Window& window) {
    require_rank(source, 0, 2);
    transpose(source, window, 0, source.rank() - 1);
  };
  define(
      table, {"t(Tensor(a) self)"},
      expanding_exactly(window_view(transpose_matrix, {.permutation = true}), expand_as_permute));
  const auto transpose_dims = [](const Call& call, Source source, Window& window) {
    transpose(source, window, call.dim("dim0", source.rank()), call.dim("dim1", source.rank()));
  };
  define(table, {"transpose.int(Tensor(a) self, int dim0, int dim1)"},
         expanding_exactly(window_view(transpose_dims, {.permutation = true}), expand_as_permute));
  const auto permute = [](const Call& call, Source source, Window& window) {
    const std::vector<int> order = call.dims("dims", source.rank());
    if (std::ssize(order) != source.rank()) fail("{} dims cannot permute {}", order.size(), source);
    window.permute(order);
  };
  define(table, {"permute(Tensor(a) self, int[] dims)"},
         window_view(permute, {.permutation = true}));

  define(table, {"expand(Tensor(a) self, SymInt[] size, *, bool implicit=False)"},
         window_view(expand, {.may_be_identity = true}));
  const auto unsqueeze = [](const Call& call, Source source, Window& window) {
    const int dim = call.dim("dim", source.rank() + 1);
    window.insert(dim, 1, window.stride_before(dim));
  };
  define(table, {"unsqueeze(Tensor(a) self, int dim)"},
         expanding_exactly(window_view(unsqueeze, {.reshape = true, .inserts_dim = true}),
                           expand_as_view));
  define(table,
         {"squeeze(Tensor(a) self)", "squeeze.dim(Tensor(a) self, int dim)",
          "squeeze.dims(Tensor(a) self, int[] dim)"},
         expanding_exactly(window_view(squeeze, {.reshape = true}), expand_as_view));

  const auto slice = [](const Call& call, Source source, Window& window) {
    const int dim = sliced_dim(call, source);
    const auto [start, length, step] = slice_range(call, source.sizes[dim]);
    window.narrow(dim, start, length, step);
  };
  define(table,
         {"slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt "
          "step=1)"},
         window_view(slice, {.slices = true, .may_be_identity = true}));
  define(table, {"select.int(Tensor(a) self, int dim, SymInt index)"},
         window_view([](const Call& call, Source source, Window& window) {
           const int dim = sliced_dim(call, source);
           window.narrow(dim, wrap_index(call, call.sym("index"), source.sizes[dim]), 1);
           window.drop(dim);
         }));
  define(table, {"diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1)"},
         window_view(diagonal));
  define(table, {"unfold(Tensor(a) self, int dimension, int size, int step)"},
         expanding_exactly(window_view(unfold), expand_as_strided));
  const auto split_evenly = [](const Call& call, Source source) {
    return split(call, source, call.sym("split_size"));
  };
  define(table,
         {"split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
          "unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]"},
         expanding_exactly(window_views(split_evenly, {.slices = true}), expand_split));
  const auto split_by_sizes = [](const Call& call, Source source) {
    return pieces(call, source, call.syms("split_sizes"));
  };
  define(table,
         {"split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]"},
         window_views(split_by_sizes, {.slices = true}));
  define(table, {"unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]"},
         expanding_exactly(window_views(unbind), expand_unbind));

  const Op view{.traits = {.view = true, .reshape = true},
                .infer = infer_view,
                .lower = lower_view,
                .simplify = [](const Node& node) { return if_same_type(node, "self"); }};
  define(table, {"view(Tensor(a) self, SymInt[] size)"}, view);
  define(table, {"_unsafe_view(Tensor self, SymInt[] size)"},
         expanding_exactly(view, expand_as_view));
  define(
      table,
      {"as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)"},
      {.traits = {.view = true},
       .infer = infer_as_strided,
       .lower = [](Lowering& lowering, const Node& node) {
         lowering.define_as_strided(node.result(), node.call().value("self"),
                                    node.call().has("storage_offset"));
       }});
}

}  // namespace graphopt::ops

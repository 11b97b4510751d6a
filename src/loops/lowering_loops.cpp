// The expressions that bodies are made of, and the loop nests around them.
#include <algorithm>

#include "loops/lowering.h"
#include "support/format.h"

namespace graphopt {
namespace {

using Kind = ExprNode::Kind;

// A reduction of at most this many terms becomes a pointwise expression. It then fuses with its
// consumers, where a loop this short would fill only a part of one vector.
constexpr int64_t kLongestUnrolledReduction = 4;
// A reduction to a single value is one row, which only one thread could walk. Above this many
// elements, which is also ATen's grain size for threads, it is done in two steps.
constexpr int64_t kLargeReduction = 1 << 15;
// The first step gets at least this many rows, if the dims allow, for threads to share.
constexpr int64_t kEnoughRows = 16;
// The row length into which a long vector is folded: it dwarfs the cost of finishing a row, and
// still gives more than kEnoughRows rows.
constexpr int64_t kFoldedRow = 1024;

bool contains(const std::vector<int>& dims, int dim) {
  return std::ranges::find(dims, dim) != dims.end();
}

// Moves the dims that satisfy `is_outer` to the front, and counts them.
template <class Predicate>
size_t hoist(DimOrder& order, const Predicate& is_outer) {
  return std::ranges::stable_partition(order, is_outer).begin() - order.begin();
}

// An index into a reduction's result, as an index into its loop with the reduced dims at 0.
Index with_reduced_dims(const Index& index, size_t rank, const std::vector<int>& dims) {
  if (index.size() == rank) return index;
  Index full(rank);
  auto next = index.begin();
  for (size_t dim = 0; dim < rank; ++dim) {
    if (!contains(dims, static_cast<int>(dim))) full[dim] = *next++;
  }
  return full;
}

int64_t example_product(const Shape& sizes, const std::vector<int>& dims) {
  int64_t count = 1;
  for (const int dim : dims) count *= sizes[dim].example();
  return count;
}

}  // namespace

// Makes the node, with the Bind of each bound variable that it uses as a further operand.
Expr Lowering::with_binds(ExprNode node) {
  std::vector<int> bound;
  for_each_sym(node, [&](const Sym& sym) {
    sym.visit([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Variable || atom.id < kFirstBoundVariable) return;
      if (contains(bound, atom.id)) return;
      bound.push_back(atom.id);
      node.operands.push_back(binds_[atom.id - kFirstBoundVariable]);
    });
  });
  return make_expr(std::move(node));
}

Expr Lowering::load(const Strided& tensor, const Index& index) {
  Sym address = tensor.type.offset;
  for (size_t dim = 0; dim < index.size(); ++dim) {
    address = address + index[dim] * tensor.type.strides[dim];
  }
  return with_binds({.kind = Kind::Load,
                     .dtype = tensor.type.dtype,
                     .id = tensor.buffer,
                     .index = std::move(address),
                     .guard = guard_});
}

Expr Lowering::read(const Value* value, const Index& index) {
  State& source = state(value);
  if (source.memory) return load(*source.memory, index);
  // The key counts the steps, because realizing any value may change what this body expands to.
  auto key = std::tuple(program_.steps.size(), index, guard_);
  if (!source.last_element || source.last_read != key) {
    source.last_element = source.body(index);
    source.last_read = std::move(key);
  }
  return source.last_element;
}

Expr Lowering::read_broadcast(const Arg& operand, const Shape& sizes, const Index& index) {
  if (operand.is<bool>()) return constant(operand.to_real(), DType::Bool);
  if (operand.is<Sym>()) return integer(operand.as<Sym>());
  if (operand.is<Real>()) return constant(operand.as<Real>(), DType::F64);
  const Value* value = operand.as<Value*>();
  const Shape& own = value->type().sizes;
  const size_t missing = sizes.size() - own.size();
  Index narrowed(own.size());
  for (size_t dim = 0; dim < own.size(); ++dim) {
    // Inference guards whatever it concluded from the example sizes.
    if (own[dim].example() == sizes[missing + dim].example()) narrowed[dim] = index[missing + dim];
  }
  return read(value, narrowed);
}

Expr Lowering::index_value(const Sym& index) {
  return with_binds({.kind = Kind::Integer, .dtype = DType::I64, .index = index});
}

Expr Lowering::holds(const Condition& condition) {
  return with_binds({.kind = Kind::Holds, .dtype = DType::Bool, .guard = condition});
}

Expr Lowering::guarded(const Condition& condition, const std::function<Expr()>& inside,
                       const Expr& otherwise) {
  const Condition open = simplified(condition);
  if (is_false(open)) return otherwise;
  if (is_true(open)) return inside();
  const Condition outer = std::exchange(guard_, guard_ && open);
  const Expr value = inside();
  guard_ = outer;
  return select(holds(open), value, otherwise);
}

Sym Lowering::checked_index(const Expr& value, const Sym& size, bool wraps, std::string message) {
  const Expr wide = cast(value, DType::I64);
  if (wide->kind == Kind::Integer &&
      always(less_equal(0, wide->index) && less(wide->index, size))) {
    return wide->index;
  }
  // Sym::variable would reduce a variable of extent 1 to 0, and lose its check.
  const int id = kFirstBoundVariable + static_cast<int>(binds_.size());
  const int64_t last = std::max<int64_t>(size.bounds().max, 2);
  Sym variable(std::make_shared<Atom>(
      Atom{.kind = Atom::Kind::Variable, .id = id, .lhs = max(size, 2), .bounds = {0, last}}));
  ExprNode bind{.kind = Kind::Bind,
                .dtype = DType::I64,
                .operands = {wide, integer(size)},
                .id = id,
                .guard = guard_,
                .message = std::move(message),
                .wraps = wraps};
  binds_.push_back(with_binds(std::move(bind)));
  return variable;
}

Expr Lowering::required(const Expr& value, const Expr& condition, std::string message) {
  if (condition->kind == Kind::Holds && is_true(condition->guard)) return value;
  return with_binds({.kind = Kind::Require,
                     .dtype = value->dtype,
                     .operands = {value, condition},
                     .guard = guard_,
                     .message = std::move(message)});
}

Expr Lowering::random(int stream, const Sym& counter) {
  return with_binds({.kind = Kind::Random, .dtype = DType::F32, .id = stream, .index = counter});
}

void Lowering::emit(Computation computation, const Shape& sizes, const DimOrder& order,
                    size_t split, const Body& value, const Body& target) {
  Index index(sizes.size());
  for (size_t position = 0; position < order.size(); ++position) {
    const Sym& size = sizes[order[position]];
    if (size == 1) continue;
    index[order[position]] = Sym::variable(static_cast<int>(computation.extents.size()), size);
    computation.extents.push_back(size);
    if (position < split) ++computation.split;
  }
  computation.value = value(index);
  computation.target = target(index);
  split_divided_axes(computation);
  program_.steps.push_back({std::move(computation), phase_, node_});
}

void Lowering::store(const Strided& destination, const Body& body) {
  const TensorType& type = destination.type;
  if (type.numel() == 0) return;
  emit({}, type.sizes, memory_order(type.sizes, type.strides), 0, body,
       [&](const Index& index) { return load(destination, index); });
}

// The buffer that it returns has the loop's rank, with size 1 in the reduced dims.
Strided Lowering::reduce_into(const Value* result, const Shape& sizes, const std::vector<int>& dims,
                              const DimOrder& order, Combiner combiner, const Body& body) {
  const auto is_reduced = [&](int dim) { return contains(dims, dim); };
  Shape kept = sizes;
  for (const int dim : dims) kept[dim] = 1;
  const TensorType type = dense_type(body(axes(sizes))->dtype, kept, order);

  Strided buffer{0, type};
  const auto& destination = state(result).destination;
  if (destination && destination->type.dtype == type.dtype &&
      destination->type.numel() == type.numel() &&
      is_dense(destination->type, row_major(destination->type.rank())) &&
      is_dense(type, row_major(type.rank()))) {
    buffer.buffer = destination->buffer;
  } else {
    buffer = new_temporary(type, result->name());
  }

  // The dim that is contiguous in memory stays innermost. If it is reduced this is a row reduction,
  // and otherwise a column reduction.
  const auto innermost =
      std::find_if(order.rbegin(), order.rend(), [&](int dim) { return sizes[dim] != 1; });
  const bool by_rows = innermost == order.rend() || is_reduced(*innermost);
  DimOrder loops = order;
  const size_t split = hoist(loops, [&](int dim) { return is_reduced(dim) != by_rows; });
  emit({.kind = by_rows ? Computation::Kind::RowReduce : Computation::Kind::ColumnReduce,
        .combiner = combiner},
       sizes, loops, split, body, [&](Index index) {
         for (const int dim : dims) index[dim] = 0;
         return load(buffer, index);
       });
  return buffer;
}

void Lowering::reduce(const Value* result, const Shape& sizes, const std::vector<int>& dims,
                      Combiner combiner, const Body& body) {
  const DType dtype = result->type().dtype;
  const size_t rank = sizes.size();
  Shape reduced_sizes;
  for (const int dim : dims) reduced_sizes.push_back(sizes[dim]);
  const Sym count = product(reduced_sizes);
  if (count == 0 || result->type().numel() == 0) {
    return define(result, [=](const Index&) {
      return cast(identity(combiner, compute_dtype(dtype)), dtype);
    });
  }
  if (count.is_constant() && count.constant_term() <= kLongestUnrolledReduction) {
    return define(result, [=](const Index& index) {
      Index full = with_reduced_dims(index, rank, dims);
      Expr total;
      for (int64_t step = 0; step < count.constant_term(); ++step) {
        const Index within = delinearize(step, reduced_sizes);
        for (size_t i = 0; i < dims.size(); ++i) full[dims[i]] = within[i];
        total = total ? apply(primitive_of(combiner), {total, body(full)}) : body(full);
      }
      return cast(total, dtype);
    });
  }

  // A long vector is folded into rows, which threads can share.
  if (rank == 1 && count.example() > kLargeReduction && mod(count, kFoldedRow) == 0) {
    const Shape folded = {floordiv(count, kFoldedRow), kFoldedRow};
    return reduce(result, folded, {0, 1}, combiner,
                  [=](const Index& index) { return body({linearize(index, folded)}); });
  }

  const DimOrder order =
      preferred_order(body(axes(sizes)), sizes, row_major(static_cast<int>(rank)));
  // For a large reduction to one value, a first step keeps the outer dims, which gives threads rows
  // to share. A second step then reduces those.
  std::vector<int> inner = order;
  std::erase_if(inner, [&](int dim) { return !contains(dims, dim) || sizes[dim] == 1; });
  std::vector<int> outer;
  const int64_t rows = example_elements(*result);
  while (rows == 1 && inner.size() > 1 && example_product(sizes, dims) > kLargeReduction &&
         example_product(sizes, outer) < kEnoughRows) {
    outer.push_back(inner.front());
    inner.erase(inner.begin());
  }
  Strided total = reduce_into(result, sizes, inner, order, combiner, body);
  if (!outer.empty()) {
    const Strided partial = total;
    total = reduce_into(result, partial.type.sizes, outer, order, combiner,
                        [&](const Index& index) { return load(partial, index); });
  }

  const auto& destination = state(result).destination;
  if (destination && destination->buffer == total.buffer) {
    state(result).memory = destination;
    return;
  }
  define(result, [=, this](const Index& index) {
    return cast(load(total, with_reduced_dims(index, rank, dims)), dtype);
  });
}

void Lowering::scan(const Value* result, int dim, Combiner combiner, const Body& body) {
  const Strided buffer = allocate(result);
  const TensorType& type = buffer.type;
  if (type.numel() == 0) return;
  DimOrder loops = memory_order(type.sizes, type.strides);
  const size_t split = hoist(loops, [&](int other) { return other != dim; });
  emit({.kind = Computation::Kind::Scan, .combiner = combiner}, type.sizes, loops, split, body,
       [&](const Index& index) { return load(buffer, index); });
}

void Lowering::scatter(const Value* result, const Value* initial, const Scatter& scatter) {
  const int rank = static_cast<int>(scatter.sizes.size());
  const bool is_empty = product(scatter.sizes) == 0;
  DimOrder loops = row_major(rank);
  if (!is_empty) loops = preferred_order(scatter.value(axes(scatter.sizes)), scatter.sizes, loops);
  const bool follows_source = rank == result->type().rank() && !state(result).destination;
  Strided buffer;
  const TensorType& type = result->type();
  const auto start = [&](const Index& index) {
    return cast(initial != nullptr ? read(initial, index) : constant(0, type.dtype),
                buffer.type.dtype);
  };
  const bool rounds_once =
      scatter.rounds_once || (is_for_gpu() && scatter.combiner == Combiner::Sum);
  if (rounds_once && is_float(type.dtype) && compute_dtype(type.dtype) != type.dtype) {
    buffer = new_temporary(contiguous_type(DType::F32, type.sizes), result->name());
    store(buffer, start);
    define(result, [this, buffer, dtype = type.dtype](const Index& index) {
      return cast(load(buffer, index), dtype);
    });
  } else if (initial != nullptr && (has_memory(initial) || !follows_source)) {
    buffer = copy_for_update(result, initial);
  } else {
    buffer = follows_source ? allocate(result, loops) : allocate(result);
    store(buffer, start);
  }
  if (is_empty) return;

  // Where positions repeat, the last write wins, so the loops over those dims keep eager's order.
  const auto collides = [&](int dim) { return contains(scatter.colliding_dims, dim); };
  std::vector<int> in_order = scatter.colliding_dims;
  std::ranges::sort(in_order);
  auto next = in_order.begin();
  for (int& dim : loops) {
    if (collides(dim)) dim = *next++;
  }
  if (style_.orders_scatters) hoist(loops, std::not_fn(collides));
  const size_t split = std::ranges::find_if(loops, collides) - loops.begin();
  emit({.kind = Computation::Kind::Scatter, .combiner = scatter.combiner}, scatter.sizes, loops,
       split, scatter.value,
       [&](const Index& index) { return load(buffer, scatter.position(index)); });
}

}  // namespace graphopt

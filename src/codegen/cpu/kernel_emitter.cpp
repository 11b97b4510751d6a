// The loops of a kernel: over its rows, and in each row once per stage.
#include "codegen/cpu/kernel_emitter.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "codegen/cpu/expr_emitter.h"
#include "codegen/cpu/schedule.h"
#include "codegen/transposes.h"
#include "support/format.h"

namespace graphopt::cpu {
namespace {

using Kind = Computation::Kind;

// An f32 sum of more terms than this is regularly flushed into a double, to bound its rounding
// error.
constexpr int64_t kLongSum = 1 << 13;
// Rows that are transposed together. 16 floats are a cache line, so each line is read only once.
constexpr int64_t kBandRows = 16;
// Each segment of a row repeats the loop's code, so their number is limited.
constexpr size_t kMostSegments = 8;
// In elements: 512 KiB of f32, about a second-level cache. A smaller kernel needs no prefetch, and
// a longer row would be evicted before its turn.
constexpr int64_t kLargeKernel = 1 << 17;

// Adds the values of `axis` at which a condition changes, as that of a concatenation does.
void add_turning_points(const Condition& condition, const Atom& axis, Shape& points) {
  for (const Condition& part : condition.parts) add_turning_points(part, axis, points);
  if (condition.kind >= Condition::Kind::And) return;
  const auto linear = as_linear(condition.lhs - condition.rhs, axis);
  if (!linear || (linear->slope != 1 && linear->slope != -1) || has_variables(linear->rest)) return;
  const Sym root = -linear->rest * linear->slope;
  const bool is_order = condition.kind >= Condition::Kind::Less;
  const bool turns_after = (condition.kind == Condition::Kind::Less) == (linear->slope == -1);
  if (!is_order || !turns_after) points.push_back(root);
  if (!is_order || turns_after) points.push_back(root + 1);
}

class KernelEmitter {
 public:
  explicit KernelEmitter(Kernel kernel)
      : kernel_(std::move(kernel)), axes_(axes(kernel_.extents)), split_(kernel_.split.value()) {}

  KernelSource run() {
    Routines::CpuKernel settings{
        .rows = kernel_.rows(), .rows_per_part = rows_per_part(kernel_), .work = work(kernel_)};
    if (kernel_.is_epilogue) settings.columns = kernel_.extents.back();
    keep_rows_in_scratch();
    const std::optional<int> widest = widest_lane();
    is_vectorized_ = widest.has_value();
    if (is_vectorized_)
      out_.statement(fmt::format("constexpr int W = kVectorBytes / {};", *widest));
    if (kernel_.is_epilogue)
      out_.statement("const i64 first_column = call.first_column, end_column = call.end_column;");
    out_.define_variable(kPartVariable, "part");
    for (const Member& member : kernel_.members) prepare_target(member.computation);

    out_.open_scope();
    locate_row();
    if (is_vectorized_ && split_ > 0 && !kernel_.is_epilogue) transpose_bands();
    const int stages = std::ranges::max(kernel_.members, {}, &Member::stage).stage + 1;
    for (int stage = 0; stage < stages; ++stage) emit_stage(stage);
    const std::string row = out_.close_scope();
    out_.statement(fmt::format("for (i64 row = begin; row < end; ++row) {{\n{}}}\nreturn true;",
                               indented(row)));
    settings.scratch_bytes = scratch_bytes_;
    return out_.finish(EncodedRoutine::of(settings).integers);
  }

 private:
  [[nodiscard]] Sym position_in_row() const {
    return linearize(std::span(axes_).subspan(split_), std::span(kernel_.extents).subspan(split_));
  }

  std::string put_in_scratch(int buffer, DType dtype, const Sym& elements) {
    const std::string name = out_.new_name('s');
    out_.statement(fmt::format("{0}* const {1} = reinterpret_cast<{0}*>(scratch + ({2}));",
                               memory_type(dtype), name, out_.size(scratch_bytes_)));
    out_.set_pointer(buffer, name);
    scratch_bytes_ = scratch_bytes_ + ceildiv(elements * byte_size(dtype), 64) * 64;
    return name;
  }

  // An operand that is contiguous across the rows, and not along them, is transposed into scratch
  // memory, a band of rows at a time. Loads refer to the bands as buffers -1, -2 and so on.
  void transpose_bands() {
    const Kernel original = kernel_;
    const Sym& row = axes_[split_ - 1];
    const Sym& length = kernel_.extents.back();
    // A tile's length depends on which tile it is, and the first is the longest.
    const Sym pitch =
        (ceildiv(substitute_axes(length, Shape(axes_.size())), kMostLanes) + 1) * kMostLanes;
    const Sym first_row = floordiv(row, kBandRows) * kBandRows;
    std::vector<Sym> corner = axes_;
    corner[split_ - 1] = first_row;
    corner.back() = 0;
    std::map<std::pair<int, Sym>, int> bands;
    const auto redirect = [&](ExprNode& node) {
      const std::optional<Sym> stride = stride_across(original, node, split_ - 1);
      if (!stride) return;
      const auto [band, is_new] =
          bands.try_emplace({node.id, node.index}, -1 - static_cast<int>(bands.size()));
      if (is_new) {
        const std::string memory = put_in_scratch(band->second, node.dtype, pitch * kBandRows);
        out_.statement(fmt::format(
            "if (row == begin || {} == 0) transpose({} + ({}), {}, {}, {}, {}, {});",
            out_.size(row - first_row), out_.pointer(node.id, node.dtype),
            out_.index(substitute_axes(node.index, corner)), out_.size(*stride), out_.size(length),
            out_.size(min(kernel_.extents[split_ - 1] - first_row, kBandRows)), memory,
            out_.size(pitch)));
      }
      node.id = band->second;
      node.index = (row - first_row) * pitch + axes_.back();
    };
    for (Member& member : kernel_.members)
      member.computation.value = rewrite(member.computation.value, redirect);
  }

  // A value that only later stages need goes to one row of scratch memory, which stays in cache.
  void keep_rows_in_scratch() {
    for (Member& member : kernel_.members) {
      const int buffer = member.buffer();
      if (member.is_stored || member.is_per_row || member.computation.kind != Kind::Map ||
          !is_needed_later(kernel_, member))
        continue;
      put_in_scratch(buffer, member.computation.target->dtype, kernel_.row_length());
      member.is_stored = true;
      const auto move = [&](ExprNode& node) {
        if (node.kind == ExprNode::Kind::Load && node.id == buffer) node.index = position_in_row();
      };
      for (Member& user : kernel_.members) {
        user.computation.value = rewrite(user.computation.value, move);
        user.computation.target = rewrite(user.computation.target, move);
      }
    }
  }

  // The bytes in the widest type that is held in vectors. Nothing for a kernel that must go one
  // element at a time.
  [[nodiscard]] std::optional<int> widest_lane() const {
    const Atom* axis = axes_.back().atom();
    const Computation& first = kernel_.members.front().computation;
    if (axis == nullptr || first.kind == Kind::Scan) return std::nullopt;
    std::unordered_map<const ExprNode*, bool> varies;
    int widest = 4;
    kernel_.for_each_node([&](const ExprNode& node) {
      bool moves = std::ranges::any_of(node.operands,
                                       [&](const Expr& operand) { return varies[operand.get()]; });
      for_each_sym(node, [&](const Sym& index) { moves = moves || index.contains(*axis); });
      varies[&node] = moves;
      if (moves) widest = std::max(widest, byte_size(node.dtype));
    });
    if (first.kind == Kind::Scatter) {
      const auto linear = as_linear(first.target->index, *axis);
      const bool lanes_may_collide =
          !linear || linear->slope != 1 || linear->rest.contains(*axis) ||
          std::ranges::any_of(first.target->operands,
                              [&](const Expr& bind) { return varies[bind.get()]; });
      if (lanes_may_collide) return std::nullopt;
    }
    for (const Member& member : kernel_.members) {
      if (!member.is_per_row) widest = std::max(widest, byte_size(member.computation.value->dtype));
    }
    return widest;
  }

  void prepare_target(const Computation& computation) {
    out_.mark_changing(computation.buffer());
    if (computation.kind != Kind::ColumnReduce) return;
    const DType dtype = computation.target->dtype;
    const std::string base = out_.pointer(computation.buffer(), dtype);
    const std::string length = out_.size(kernel_.row_length());
    out_.statement(fmt::format("fill({} + part * ({}), {}, {});", base, length, length,
                               out_.emit(identity(computation.combiner.value(), dtype)).text));
  }

  void locate_row() {
    std::string rest = "row";
    for (size_t axis = split_; axis-- > 0;) {
      const std::string name = fmt::format("i{}", axis);
      const std::string extent = axis > 0 ? out_.size(kernel_.extents[axis]) : "";
      const std::string outer =
          axis > 0
              ? out_.define(DType::I64, 1, false, fmt::format("quotient({}, {})", rest, extent))
                    .text
              : "";
      out_.statement(fmt::format("const i64 {} = {}{};", name, rest,
                                 axis > 0 ? fmt::format(" - {} * ({})", outer, extent) : ""));
      out_.define_variable(static_cast<int>(axis), name);
      rest = outer;
    }
  }

  void finish_member(const Member& member, const Expr& target, const Code& value) {
    if (member.is_stored) out_.store(target, value);
    out_.forward(member.buffer(), value);
  }

  void emit_stage(int stage) {
    std::vector<const Member*> walkers;
    for (const Member& member : kernel_.members) {
      if (member.stage != stage) continue;
      if (member.is_per_row) {
        finish_member(member, member.computation.target, out_.emit(member.computation.value));
      } else {
        walkers.push_back(&member);
      }
    }
    if (walkers.empty()) return;
    for (const Member* member : walkers) declare_accumulator(*member);
    emit_loop(split_, walkers);
    for (const Member* member : walkers) {
      const Computation& computation = member->computation;
      if (computation.kind != Kind::RowReduce) continue;
      const std::string& name = accumulators_.at(member);
      const std::string total =
          is_long_sum(computation)
              ? name + ".total()"
              : fmt::format("reduce_lanes({}, [](auto a, auto b) {{ return {}(a, b); }})", name,
                            info(primitive_of(computation.combiner.value())).name);
      finish_member(*member, computation.target,
                    out_.define(computation.value->dtype, 1, false, total));
    }
  }

  [[nodiscard]] bool is_long_sum(const Computation& computation) const {
    return computation.kind == Kind::RowReduce && computation.combiner == Combiner::Sum &&
           computation.value->dtype == DType::F32 &&
           !always(less_equal(kernel_.row_length(), kLongSum));
  }

  void declare_accumulator(const Member& member) {
    const Computation& computation = member.computation;
    if (computation.kind != Kind::RowReduce && computation.kind != Kind::Scan) return;
    const std::string& name = accumulators_[&member] = out_.new_name('a');
    if (is_long_sum(computation)) return out_.statement(fmt::format("LongSum<W> {};", name));
    const Code start = out_.emit(identity(computation.combiner.value(), computation.value->dtype));
    out_.statement(fmt::format("auto {} = {};", name,
                               is_vectorized_ ? out_.as_vector(start).text : start.text));
  }

  void emit_loop(size_t axis, const std::vector<const Member*>& walkers) {
    if (axis + 1 == axes_.size()) {
      const Shape bounds = segment_bounds(walkers);
      for (size_t i = 0; i + 1 < bounds.size(); ++i)
        emit_segment(bounds[i], bounds[i + 1] - bounds[i], walkers);
      return;
    }
    const std::string name = fmt::format("i{}", axis);
    out_.open_scope();
    out_.define_variable(static_cast<int>(axis), name);
    emit_loop(axis + 1, walkers);
    const std::string body = out_.close_scope();
    out_.statement(fmt::format("for (i64 {0} = 0; {0} < {1}; ++{0}) {{\n{2}}}", name,
                               out_.size(kernel_.extents[axis]), indented(body)));
  }

  // The last axis is cut where conditions change, so that within a segment they are decided.
  [[nodiscard]] Shape segment_bounds(const std::vector<const Member*>& walkers) const {
    Shape points;
    if (const Atom* axis = axes_.back().atom()) {
      for (const Member* member : walkers) {
        member->computation.for_each_node(
            [&](const ExprNode& node) { add_turning_points(node.guard, *axis, points); });
      }
    }
    std::ranges::stable_sort(points, {}, &Sym::example);
    Shape bounds = {0};
    for (const Sym& point : points) {
      if (bounds.size() < kMostSegments &&
          always(less(bounds.back(), point) && less(point, kernel_.extents.back()))) {
        bounds.push_back(point);
      }
    }
    bounds.push_back(kernel_.extents.back());
    return bounds;
  }

  void emit_segment(const Sym& start, const Sym& length,
                    const std::vector<const Member*>& walkers) {
    const auto axis = static_cast<int>(axes_.size()) - 1;
    const std::string name = fmt::format("i{}", axis);
    std::vector<Sym> shifted = axes_;
    shifted.back() = start + Sym::variable(axis, length);
    out_.open_scope();
    out_.define_variable(axis, name, is_vectorized_);
    if (walkers.front()->stage == 1 && is_vectorized_) prefetch_next_row(shifted);
    for (const Member* member : walkers) {
      Computation computation = member->computation;
      if (shifted != axes_) computation.reindex(kernel_.extents, shifted);
      emit_element(*member, computation);
    }
    const std::string body = indented(out_.close_scope());
    if (kernel_.is_epilogue) {
      return out_.statement(fmt::format(
          "i64 {0} = first_column;\n"
          "for (; {0} + W <= end_column; {0} += W) {{\n  constexpr AllLanes lanes;\n{1}}}\n"
          "if (const FirstLanes lanes{{int(end_column - {0})}}; lanes.count > 0) {{\n{1}}}",
          name, body));
    }
    // A cut is not specialized, so the steps of an unrolled loop can share one function.
    const std::string end =
        length == kernel_.extents.back() ? out_.size(length) : out_.index(length);
    if (!is_vectorized_)
      return out_.statement(
          fmt::format("for (i64 {0} = 0; {0} < {1}; ++{0}) {{\n{2}}}", name, end, body));
    out_.statement(fmt::format(
        "for (i64 {0} = 0; {0} + W <= {1}; {0} += W) {{\n  constexpr AllLanes lanes;\n{2}}}", name,
        end, body));
    if (mod(length, kMostLanes) == 0) return;
    out_.statement(
        fmt::format("if (const FirstLanes lanes{{int(({1}) & (W - 1))}}; lanes.count > 0) {{\n"
                    "  const i64 {0} = {1} - lanes.count;\n{2}}}",
                    name, end, body));
  }

  // Only one stage of a row reads each operand from memory. Prefetching the next row keeps the
  // memory busy during the other stages.
  void prefetch_next_row(const std::vector<Sym>& position) {
    if (split_ == 0 || product(kernel_.extents).example() < kLargeKernel ||
        kernel_.row_length().example() > kLargeKernel)
      return;
    const Atom* row = axes_[split_ - 1].atom();
    std::set<int> done;
    kernel_.for_each_node([&](const ExprNode& node) {
      if (row == nullptr || node.kind != ExprNode::Kind::Load || !node.operands.empty() ||
          node.id < 0)
        return;
      const bool is_unstored = std::ranges::any_of(kernel_.members, [&](const Member& member) {
        return member.buffer() == node.id && !member.is_stored;
      });
      const auto down = as_linear(node.index, *row);
      const auto along = as_linear(node.index, *axes_.back().atom());
      if (is_unstored || !down || down->slope == 0 || !along || along->slope != 1 ||
          !done.insert(node.id).second)
        return;
      out_.statement(fmt::format("__builtin_prefetch({} + ({}), 0, 2);",
                                 out_.pointer(node.id, node.dtype),
                                 out_.index(substitute_axes(node.index + down->slope, position))));
    });
  }

  void emit_element(const Member& member, const Computation& computation) {
    const Expr& target = computation.target;
    Code value = out_.emit(computation.value);
    if (computation.kind == Kind::Map) return finish_member(member, target, value);
    if (!computation.combiner) return out_.store(target, value);

    const Primitive combiner = primitive_of(*computation.combiner);
    if (computation.kind == Kind::ColumnReduce || computation.kind == Kind::Scatter) {
      const DType dtype = compute_dtype(target->dtype);
      const Code total =
          out_.apply(dtype == DType::Bool ? Primitive::Or : combiner,
                     {out_.convert(out_.emit(target), dtype), out_.convert(value, dtype)}, dtype);
      return out_.store(target, out_.convert(total, target->dtype));
    }
    const std::string& accumulator = accumulators_.at(&member);
    std::string operand = value.text;
    if (is_vectorized_) {
      operand = fmt::format("pad_lanes({}, {}, lanes)", out_.as_vector(value).text,
                            out_.emit(identity(*computation.combiner, value.dtype)).text);
    }
    if (is_long_sum(computation))
      return out_.statement(fmt::format("{}.add({});", accumulator, operand));
    out_.statement(fmt::format("{0} = {1}({0}, {2});", accumulator, info(combiner).name, operand));
    if (computation.kind == Kind::Scan)
      out_.store(target, out_.convert({accumulator, value.dtype, out_.depth()}, target->dtype));
  }

  Kernel kernel_;
  std::vector<Sym> axes_;
  size_t split_;
  bool is_vectorized_ = false;
  ExprEmitter out_;
  Sym scratch_bytes_;
  std::map<const Member*, std::string> accumulators_;
};

}  // namespace

KernelSource emit_kernel(const Kernel& kernel) { return KernelEmitter(kernel).run(); }

}  // namespace graphopt::cpu

// The program after fusion: kernels and routine calls, in the order in which they run.
#pragma once

#include <any>
#include <variant>
#include <vector>

#include "loops/loop_program.h"

namespace graphopt {

// A computation as part of a kernel, over the kernel's axes.
struct Member {
  Computation computation;
  // A row is walked once per stage, so that a stage can use the reductions of those before it.
  int stage = 0;
  bool is_per_row = false;  // it uses only the outer axes, and runs before its stage's walk
  bool is_stored = true;    // whether anything outside the kernel needs it

  [[nodiscard]] int buffer() const { return computation.buffer(); }
  [[nodiscard]] bool reduces_columns() const {
    return computation.kind == Computation::Kind::ColumnReduce;
  }
  // Whether it has one value for each row.
  [[nodiscard]] bool needs_whole_rows() const {
    return is_per_row || computation.kind == Computation::Kind::RowReduce;
  }
};

// The variable that numbers the parts of the rows, each of which reduces its columns apart.
inline constexpr int kPartVariable = kFirstBoundVariable - 1;

// A member reads another's result only at the point where it was computed.
struct Kernel {
  Shape extents;
  // The axes before this count rows, which are independent but for column reductions. Unset if
  // every axis is independent.
  std::optional<size_t> split;
  std::vector<Member> members;
  // It may run on each tile that the launch before it finishes, and so at the same time as that.
  bool is_epilogue = false;
  std::any schedule;  // whatever else a back end has decided

  [[nodiscard]] Sym rows() const { return product(std::span(extents).first(split.value())); }
  [[nodiscard]] Sym row_length() const {
    return product(std::span(extents).subspan(split.value()));
  }
  void for_each_node(const std::function<void(const ExprNode&)>& visitor) const {
    for (const Member& member : members) member.computation.for_each_node(visitor);
  }
  void reindex(const Shape& new_extents, const std::vector<Sym>& old_axes) {
    for (Member& member : members) member.computation.reindex(new_extents, old_axes);
    extents = new_extents;
  }
};

struct Launch {
  std::variant<Kernel, RoutineCall> work;
  Phase phase = Phase::Forward;
  const Node* node = nullptr;  // the first that it came from, if any
  bool is_frozen = false;      // it runs once, and not on each call
};

// Whether a later stage reads the member's result.
bool is_needed_later(const Kernel& kernel, const Member& member);

// Makes a column reduction write one row for each part, into a buffer that is added here.
void reduce_in_parts(const Kernel& kernel, Member& member, const Sym& parts,
                     std::vector<Buffer>& buffers);

// Without the values that never leave the kernel.
Accesses accesses(const Kernel& kernel);

}  // namespace graphopt

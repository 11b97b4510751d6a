// The loop IR: what to compute, on which buffers, before fusion and without any schedule.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graphopt/graph.h"
#include "loops/buffer.h"
#include "loops/expr.h"
#include "loops/routine_call.h"

namespace graphopt {

// The combiner's neutral element, such as 0 for a sum.
Expr identity(Combiner combiner, DType dtype);
Primitive primitive_of(Combiner combiner);

// A loop nest with one store. Axis i is the variable axes(extents)[i]; the last is innermost.
struct Computation {
  enum class Kind : uint8_t {
    Map,           // target = value
    RowReduce,     // combines over the axes from `split` on
    ColumnReduce,  // combines over the axes before `split`; the target is dense in the others
    Scan,          // target = the running combination along the axes from `split` on
    Scatter,       // targets may repeat along the axes from `split` on, which then run in order
  };

  Kind kind = Kind::Map;
  Shape extents;
  size_t split = 0;
  std::optional<Combiner> combiner;  // a Scatter without one overwrites
  Expr value;
  Expr target;  // the Load that would read what is stored

  [[nodiscard]] int buffer() const { return target->id; }
  // Visits the nodes of the value and of the target's address.
  void for_each_node(const std::function<void(const ExprNode&)>& visitor) const;
  // Changes the loop variables. `old_axes` gives each old variable in terms of the new ones.
  void reindex(Shape new_extents, const std::vector<Sym>& old_axes);
};

// A loop variable for each extent.
std::vector<Sym> axes(const Shape& extents);

// The row-major position of `index` in `sizes`, and back.
Sym linearize(std::span<const Sym> index, std::span<const Sym> sizes);
std::vector<Sym> delinearize(const Sym& position, const Shape& sizes);

struct Step {
  std::variant<Computation, RoutineCall> work;
  Phase phase = Phase::Forward;
  const Node* node = nullptr;  // the graph's node that it came from, if any
  bool is_frozen = false;
};

// The buffers that a step touches, without repeats.
struct Accesses {
  std::vector<int> reads;
  std::vector<int> writes;
};
Accesses accesses(const Computation& computation);
Accesses accesses(const RoutineCall& call);
Accesses accesses(const Step& step);

// Whether the data can make it fail, as an index out of range does.
bool is_check(const ExprNode& node);  // leaving its operands aside
bool can_fail(const Expr& expr);
bool can_fail(const Step& step);

// What a back end wants of the loop programs that it gets.
struct LoweringStyle {
  bool is_for_gpu = false;
  // Whether the dims along which a scatter's targets may repeat are its innermost loops.
  bool orders_scatters = false;
};

struct LoopProgram {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;  // in order, forward's first
  std::vector<Strided> outputs;
  std::vector<Strided> tangents;
  std::vector<Strided> gradients;
  // The inputs that as_strided addresses by an absolute offset. At run time, their storage offset
  // must be the captured one.
  std::vector<int> inputs_with_fixed_offset;
  std::vector<Subgraph> subgraphs;  // for routines that run them
};

}  // namespace graphopt

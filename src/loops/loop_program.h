// The loop IR: what to compute, on which buffers, before fusion and without any schedule.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graphopt/graph.h"
#include "loops/expr.h"

namespace graphopt {

struct Buffer {
  enum class Kind : uint8_t { Temporary, Input, Output, Tangent, Gradient, Constant };

  Kind kind = Kind::Temporary;
  int index = 0;  // among the graph's inputs, outputs and so on
  DType dtype = DType::F32;
  Sym elements;
  std::string name;
  bool is_frozen = false;          // it holds the same on every call; see freezing.h
  Sym gaps;                        // how many of a temporary's elements its strides step over
  std::optional<TensorType> type;  // of the tensor that fills a temporary, if one does

  [[nodiscard]] Sym bytes() const { return elements * byte_size(dtype); }
};

// A tensor in a buffer. Its strides are the real ones, which may differ from the graph's.
struct Strided {
  int buffer = 0;
  TensorType type;
};

enum class Combiner : uint8_t { Sum, Product, Max, Min };

// The value that leaves any other unchanged.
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
  // Rewrites the nest over new axes, of which the old ones are the given functions.
  void reindex(Shape new_extents, const std::vector<Sym>& old_axes);
};

std::vector<Sym> axes(const Shape& extents);

// The row-major position of `index` in `sizes`, and back.
Sym linearize(std::span<const Sym> index, std::span<const Sym> sizes);
std::vector<Sym> delinearize(const Sym& position, const Shape& sizes);

// A call of one of the routines in runtime/routine.h.
struct RoutineCall {
  std::string routine;  // "matmul" for make_matmul
  std::vector<std::optional<Strided>> reads;
  std::vector<std::optional<Strided>> writes;
  std::vector<Sym> integers;
  std::vector<Real> reals;
  std::string text;
  std::vector<int> updates;  // the buffers among `reads` that it also writes
  Sym flops;
};

// In the place of a routine: it reads the value of the symbol that is its first integer. The
// second, if there is one, is the most that this can be. No step moves across it.
inline constexpr std::string_view kBindSize = "bind_size";

struct Step {
  std::variant<Computation, RoutineCall> work;
  Phase phase = Phase::Forward;
  const Node* node = nullptr;  // that it came from, if any
  bool is_frozen = false;
};

// Each buffer once.
struct Accesses {
  std::vector<int> reads;
  std::vector<int> writes;
};
Accesses accesses(const Computation& computation);
Accesses accesses(const RoutineCall& call);
Accesses accesses(const Step& step);

// Whether the data can make it fail, as an index out of range does.
bool can_fail(const Expr& expr);
bool can_fail(const Step& step);

struct LoopProgram {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;  // in order, forward's first
  std::vector<Strided> outputs;
  std::vector<Strided> tangents;
  std::vector<Strided> gradients;
  // The inputs whose place in their storage matters, and must be the recorded one.
  std::vector<int> inputs_with_fixed_offset;
  std::vector<std::string> subgraphs;  // as JSON, for routines that run them
};

}  // namespace graphopt

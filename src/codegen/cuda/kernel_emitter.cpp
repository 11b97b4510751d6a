// The loops of one thread, for each form of schedule.h.
#include "codegen/cuda/kernel_emitter.h"

#include <algorithm>
#include <ranges>

#include "codegen/cuda/expr_emitter.h"
#include "codegen/cuda/indices.h"
#include "codegen/cuda/schedule.h"
#include "codegen/transposes.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt::cuda {
namespace {

using Kind = Computation::Kind;
using Action = std::function<void()>;

class KernelEmitter {
 public:
  explicit KernelEmitter(const Kernel& kernel)
      : kernel_(kernel), grid_(std::any_cast<const Grid&>(kernel.schedule)), out_(grid_.width) {}

  KernelSource run(const std::vector<Buffer>& buffers) {
    const Sym excess = excess_over_32_bits(kernel_);
    for (const Member& member : kernel_.members) out_.mark_changing(member.buffer());
    locate_thread();
    if (grid_.form == Grid::Form::Flat) {
      walk(0, "", [&] { emit_elements(0); });
    } else if (grid_.form == Grid::Form::Transposing) {
      emit_square();
    } else {
      emit_rows();
    }
    const bool is_narrow = excess.example() == 0;
    Sym unsuitable = is_narrow ? excess : 0;
    for (const Sym& rest : std::set(out_.remainders.begin(), out_.remainders.end()))
      unsuitable = unsuitable + rest;
    const Routines::CudaKernel settings{.blocks = grid_.spans * grid_.parts, .misfit = unsuitable};
    KernelSource source = out_.finish(EncodedRoutine::of(settings).integers);
    source.enclose = [threads = grid_.threads,
                      launch = launcher(buffers, is_narrow, unsuitable != 0)](
                         const std::string& statements, const KernelArguments& arguments) {
      // Without the second bound, ptxas would spill registers to fit in more blocks.
      return fmt::format(
          "template <class Index, int V>\n"
          "__global__ void __launch_bounds__({}, 1) run(const Arguments<{}, {}, {}> call) "
          "{{\n  await_earlier_kernels();\n{}}}\n\n{}",
          threads, arguments.buffers.size(), arguments.integers.size(), arguments.reals.size(),
          statements, launch);
    };
    return source;
  }

 private:
  // The plain form is for the sizes and addresses that the fast one cannot be proved to suit.
  [[nodiscard]] std::string launcher(const std::vector<Buffer>& buffers, bool is_narrow,
                                     bool depends_on_sizes) const {
    std::vector<size_t> may_be_unaligned;
    for (size_t position = 0; const int buffer : out_.arguments().buffers) {
      if (out_.packed_buffers.contains(buffer) && buffers[buffer].kind != Buffer::Kind::Temporary)
        may_be_unaligned.push_back(position);
      ++position;
    }
    std::string kernel = fmt::format("run<{}, {}>", is_narrow ? "i32" : "i64", grid_.width);
    if (depends_on_sizes || !may_be_unaligned.empty()) {
      kernel = fmt::format("grid.suits({}) ? &{} : &run<i64, 1>", fmt::join(may_be_unaligned, ", "),
                           kernel);
    }
    std::string messages;
    for (const std::string& message : out_.messages) messages += quote(message) + ", ";
    return fmt::format(
        "int launch(const GridLaunch& grid) {{\n"
        "  static const char* const messages[] = {{{}nullptr}};\n"
        "  return start({}, {}, grid, messages);\n}}\n",
        messages, kernel, grid_.threads);
  }

  void line(std::string_view format, const auto&... values) {
    out_.statement(fmt::format(fmt::runtime(format), values...));
  }

  void block(const std::string& head, const Action& inside) {
    out_.open_scope();
    inside();
    const std::string body = indented(out_.close_scope());
    line("{} {{\n{}}}", head, body);
  }

  std::string operand(const Sym& value) {
    const std::string text = out_.size(value);
    return value.is_constant() || value.atom() != nullptr ? text : "(" + text + ")";
  }

  void locate_thread() {
    line("const Index thread = threadIdx.x % {0}, group = threadIdx.x / {0};", grid_.lanes);
    line("const Index block = blockIdx.x;");
    const bool has_spans = grid_.spans != 1;
    const std::string spans = operand(grid_.spans);
    if (has_spans && grid_.parts != 1) {
      line("const Index part = quotient(block, {0}), span = block - part * {0};", spans);
    } else {
      line("const Index {} = block, {} = 0;", has_spans ? "span" : "part",
           has_spans ? "part" : "span");
    }
    out_.define_variable(kPartVariable, "part");
    if (!grid_.span) return;
    line("constexpr int kSteps = {} / V;", *grid_.span / grid_.lanes);
  }

  // Returns the names of the coordinates of a row-major position.
  std::vector<std::string> take_apart(std::string position, std::span<const Sym> extents) {
    std::vector<std::string> names(extents.size());
    for (size_t axis = extents.size(); axis-- > 1;) {
      const std::string extent = operand(extents[axis]);
      const std::string outer = out_.new_name('q');
      names[axis] = out_.new_name('j');
      line("const Index {0} = quotient({1}, {2}), {3} = {1} - {0} * {2};", outer, position, extent,
           names[axis]);
      position = outer;
    }
    if (!names.empty()) names[0] = position;
    return names;
  }

  void define_axes(size_t first, std::span<const std::string> names) {
    for (const std::string& name : names) out_.define_variable(static_cast<int>(first++), name);
  }

  // For the thread's V elements, which start `at` among those of the axes from `first` on.
  void at_elements(size_t first, const std::string& condition, const Action& inside) {
    const auto extents = std::span(kernel_.extents).subspan(first);
    block(fmt::format("if ({}at < {})", condition, operand(product(extents))), [&] {
      const std::vector<std::string> names = take_apart("at", extents);
      define_axes(first, std::span(names).first(names.size() - 1));
      out_.open_lanes(static_cast<int>(kernel_.extents.size()) - 1, extents.back(), names.back());
      inside();
      out_.close_lanes();
    });
  }

  // Unrolling lets arrays indexed by `step` live in registers. The plain form has too many steps.
  [[nodiscard]] std::string step_loop() const {
    return fmt::format(
        "#pragma unroll(V == {} ? kSteps : 1)\nfor (int step = 0; step < kSteps; ++step)",
        grid_.width);
  }

  // A thread takes the same elements in every walk.
  void walk(size_t first, const std::string& condition, const Action& inside) {
    const std::string head = grid_.span
                                 ? step_loop()
                                 : fmt::format("for (Index at = thread * V; at < {}; at += {} * V)",
                                               operand(kernel_.row_length()), grid_.lanes);
    block(head, [&] {
      if (grid_.span)
        line("const Index at = span * {} + (step * {} + thread) * V;", *grid_.span, grid_.lanes);
      at_elements(first, condition, inside);
    });
  }

  [[nodiscard]] std::string collective(const char* name, const Computation& computation) const {
    return fmt::format("{}<{}, {}, {}>", name, grid_.lanes, grid_.threads,
                       combiner_name(computation.combiner.value()));
  }

  std::string start_of(const Computation& computation) {
    return out_.emit(identity(computation.combiner.value(), computation.value->dtype)).text;
  }

  void emit_elements(int stage) {
    for (const Member& member : kernel_.members) {
      const Computation& computation = member.computation;
      const bool is_kept = grid_.kept.contains(member.buffer());
      if (is_kept && member.stage < stage)
        out_.forward(member.buffer(), {held_.at(&member), computation.value->dtype, out_.depth()});
    }
    for (const Member& member : kernel_.members) {
      if (member.stage == stage && !member.is_per_row) emit_element(member);
    }
  }

  void emit_element(const Member& member) {
    const Computation& computation = member.computation;
    const Code value = out_.emit(computation.value);
    if (computation.kind == Kind::Scatter && computation.combiner) {
      out_.combine_atomically(computation.target, value, *computation.combiner);
    } else if (computation.combiner) {
      line("{0} = combine<{1}>({0}, {2});", held_.at(&member), combiner_name(*computation.combiner),
           value.text);
    } else {
      if (member.is_stored) out_.store(computation.target, value);
      if (grid_.kept.contains(member.buffer())) line("{} = {};", held_.at(&member), value.text);
      out_.forward(member.buffer(), value);
    }
  }

  // Threads read an operand that lies across the rows along its own lines, into shared memory.
  void emit_square() {
    constexpr size_t kMostTiles = 4;  // Even of f64, they fit a block's 48 KiB of shared memory.
    const size_t down = kernel_.extents.size() - 2;
    Shape squares = kernel_.extents;
    for (Sym& extent : std::span(squares).last(2)) extent = ceildiv(extent, kTransposeTile);
    const std::vector<std::string> corner = take_apart("part", squares);
    define_axes(0, std::span(corner).first(down));
    const auto over_square = [&](const char* row, const char* column, const Action& inside) {
      block(fmt::format("#pragma unroll\nfor (int step = 0; step < {}; step += {})", kTransposeTile,
                        grid_.groups()),
            [&] {
              line("const Index line = step + group;");
              line("const Index row = {0} * {4} + {1}, column = {2} * {4} + {3};", corner[down],
                   row, corner[down + 1], column, kTransposeTile);
              block(fmt::format("if (row < {} && column < {})", operand(kernel_.extents[down]),
                                operand(kernel_.extents.back())),
                    [&] {
                      define_axes(down, std::vector<std::string>{"row", "column"});
                      inside();
                    });
            });
    };

    // Loads refer to the tiles as buffers -1, -2 and so on.
    const Kernel original = kernel_;
    std::vector<Expr> loads;
    const auto redirect = [&](ExprNode& node) {
      if (!stride_across(original, node, down)) return;
      const auto tile =
          std::ranges::find_if(
              loads,
              [&](const Expr& load) { return load->id == node.id && load->index == node.index; }) -
          loads.begin();
      if (tile == kMostTiles) return;
      if (tile == std::ssize(loads)) loads.emplace_back(node);
      node.id = -1 - static_cast<int>(tile);
    };
    for (Member& member : kernel_.members)
      member.computation.value = rewrite(member.computation.value, redirect);
    for (size_t tile = 0; tile < loads.size(); ++tile) {
      // The extra element puts each of a column's elements in a bank of its own.
      line("__shared__ {0} tile{1}[{2}][{2} + 1];", register_type(loads[tile]->dtype), tile,
           kTransposeTile);
    }
    over_square("thread", "line", [&] {
      for (size_t tile = 0; tile < loads.size(); ++tile)
        line("tile{}[line][thread] = {};", tile, out_.emit(loads[tile]).text);
    });
    line("__syncthreads();");
    over_square("line", "thread", [&] {
      for (int tile = 0; tile < std::ssize(loads); ++tile) {
        out_.forward(-1 - tile,
                     {fmt::format("tile{}[thread][line]", tile), loads[tile]->dtype, out_.depth()});
      }
      emit_elements(0);
    });
  }

  void declare_array(const Member& member) {
    const std::string name = out_.new_name('a');
    line("{} {}[kSteps][V];", register_type(member.computation.value->dtype), name);
    held_[&member] = name + "[step][lane]";
  }

  void for_each_held(const std::string& statement) {
    line("{} {{\n  #pragma unroll\n  for (int lane = 0; lane < V; ++lane) {};\n}}", step_loop(),
         statement);
  }

  void emit_rows() {
    auto columns = std::views::filter(kernel_.members, &Member::reduces_columns);
    for (const Member& member : kernel_.members) {
      if (member.reduces_columns() || grid_.kept.contains(member.buffer())) declare_array(member);
    }
    for (const Member& member : columns)
      for_each_held(fmt::format("{} = {}", held_.at(&member), start_of(member.computation)));
    const std::string rows = operand(kernel_.rows());
    const std::string start = fmt::format("Index first_row = part * {}", grid_.groups());
    block(columns.empty() ? fmt::format("if (const {}; first_row < {})", start, rows)
                          : fmt::format("for ({}; first_row < {}; first_row += {})", start, rows,
                                        out_.size(grid_.parts * grid_.groups())),
          [&] {
            // A group past the end still joins the collectives, and reads only the last row.
            line("const bool has_row = first_row + group < {};", rows);
            line("const Index row = has_row ? first_row + group : {} - 1;", rows);
            define_axes(0, take_apart("row", std::span(kernel_.extents).first(*kernel_.split)));
            grid_.form == Grid::Form::Scan ? emit_scan() : emit_stages();
          });
    if (columns.empty()) return;
    for (const Member& member : columns) {
      for_each_held(fmt::format("{0} = {1}({0})", held_.at(&member),
                                collective("reduce_column", member.computation)));
    }
    walk(*kernel_.split, "group == 0 && ", [&] {
      for (const Member& member : columns) {
        const Expr& target = member.computation.target;
        out_.store(target, {held_.at(&member), target->dtype, out_.depth()});
      }
    });
  }

  void emit_stages() {
    std::vector<std::pair<Expr, Code>> row_results;
    const auto finish = [&](const Member& member, const Code& value) {
      if (member.is_stored) row_results.emplace_back(member.computation.target, value);
      out_.forward(member.buffer(), value);
    };
    const int stages = std::ranges::max(kernel_.members, {}, &Member::stage).stage + 1;
    for (int stage = 0; stage < stages; ++stage) {
      std::vector<const Member*> reductions;
      bool walks = false;
      for (const Member& member : kernel_.members) {
        if (member.stage != stage) continue;
        const Computation& computation = member.computation;
        walks = walks || !member.is_per_row;
        if (member.is_per_row) finish(member, out_.emit(computation.value));
        if (computation.kind != Kind::RowReduce) continue;
        reductions.push_back(&member);
        line("auto {} = {};", held_[&member] = out_.new_name('a'), start_of(computation));
      }
      if (walks) walk(*kernel_.split, "has_row && ", [&] { emit_elements(stage); });
      for (const Member* member : reductions) {
        const Computation& computation = member->computation;
        finish(*member, out_.define(computation.value->dtype, out_.depth(), false,
                                    fmt::format("{}({})", collective("reduce_row", computation),
                                                held_.at(member))));
      }
    }
    store_row_results(row_results);
  }

  // Every lane has computed them, and may still need to read what one of them replaces.
  void store_row_results(const std::vector<std::pair<Expr, Code>>& results) {
    if (results.empty()) return;
    const std::vector<int> reads = accesses(kernel_).reads;
    if (std::ranges::any_of(results, [&](const auto& result) {
          return std::ranges::count(reads, result.first->id) > 0;
        }))
      line("__syncthreads();");
    block("if (has_row && thread == 0)", [&] {
      for (const auto& [target, value] : results) out_.store(target, value);
    });
  }

  void emit_scan() {
    const Computation& computation = kernel_.members.front().computation;
    line("auto carry = {};", start_of(computation));
    block(fmt::format("for (Index first = 0; first < {}; first += {})",
                      operand(kernel_.row_length()), grid_.lanes),
          [&] {
            line("const Index at = first + thread;\nauto term = {};", start_of(computation));
            at_elements(*kernel_.split, "has_row && ",
                        [&] { line("term = {};", out_.emit(computation.value).text); });
            line("term = {}(term, carry);", collective("scan_row", computation));
            at_elements(*kernel_.split, "has_row && ", [&] {
              out_.store(computation.target,
                         out_.convert({"term", computation.value->dtype, out_.depth()},
                                      computation.target->dtype));
            });
          });
  }

  Kernel kernel_;
  Grid grid_;
  ExprEmitter out_;
  std::map<const Member*, std::string> held_;  // its accumulator, or its value between stages
};

}  // namespace

KernelSource emit_kernel(const Kernel& kernel, const std::vector<Buffer>& buffers) {
  return KernelEmitter(kernel).run(buffers);
}

}  // namespace graphopt::cuda

#include "codegen/fusion.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "codegen/domain.h"
#include "ir/sym_growth.h"

namespace graphopt {
namespace {

using Kind = Computation::Kind;

// Loop nests in one kernel. This bounds the work of fitting another in, and the kernel's operands.
constexpr size_t kMostMembers = 24;
// g++'s time grows faster than a function's length beyond about this much `code_size`.
constexpr int kLargestCode = 2000;
// A reduction with fewer rows than this would keep a large kernel from being shared among threads.
constexpr int64_t kFewestRows = 16;
// Up to this many elements, starting a kernel and its threads costs about as much as its work.
constexpr int64_t kSmallKernel = 1 << 15;
// Joining an earlier kernel computes a result sooner, and so holds its memory for longer. These
// limit by how many launches: for a kernel that merely reads the same data, and for a routine's
// result.
constexpr int kFurthestSibling = 24;
constexpr int kFurthestRoutine = 3;
constexpr int kNoGroup = -1;

bool is_reduction(const Computation& c) {
  return c.kind == Kind::RowReduce || c.kind == Kind::ColumnReduce;
}
Sym rows_of(const Computation& c) { return product(std::span(c.extents).first(c.split)); }

// Roughly the instructions in the loop's body.
int code_size(const Computation& computation) {
  constexpr int kLongestInlined = 50;  // Anything dearer is a call.
  int size = 0;
  computation.for_each_node([&](const ExprNode& node) {
    size += node.kind == ExprNode::Kind::Apply
                ? std::min(info(node.primitive).cost, kLongestInlined)
                : weight(node.index);
  });
  return size;
}

size_t axes_covering(const Shape& extents, const Sym& rows) {
  size_t count = 0;
  while (product(std::span(extents).first(count)) != rows) ++count;
  return count;
}

// A launch while it can still grow. Its members keep their own axes until the end.
struct Group {
  Launch launch;
  int position = 0;  // in the order of launches
  std::set<int> dependencies;
  int code_size = 0;

  [[nodiscard]] Kernel* kernel() { return std::get_if<Kernel>(&launch.work); }
};

// How a computation would join a kernel.
struct Fit {
  int group = 0;
  Shape extents;
  std::optional<size_t> split;
  int stage = 0;
  bool is_per_row = false;
  int64_t shared_bytes = 0;
};

std::optional<Fit> align(const Kernel& kernel, const Computation& candidate) {
  const std::optional<Sym> rows = kernel.split ? std::optional(kernel.rows()) : std::nullopt;
  Fit fit;
  if (product(candidate.extents) == product(kernel.extents)) {
    const auto extents = common_refinement(kernel.extents, candidate.extents);
    if (!extents || (rows && is_reduction(candidate) && *rows != rows_of(candidate)))
      return std::nullopt;
    fit.extents = *extents;
  } else if (rows && candidate.kind == Kind::Map && product(candidate.extents) == *rows) {
    const auto inner = kernel.extents.begin() + static_cast<std::ptrdiff_t>(*kernel.split);
    const auto extents = common_refinement({kernel.extents.begin(), inner}, candidate.extents);
    if (!extents) return std::nullopt;
    fit = {.extents = *extents, .is_per_row = true};
    fit.extents.insert(fit.extents.end(), inner, kernel.extents.end());
  } else {
    return std::nullopt;
  }
  if (rows) {
    fit.split = axes_covering(fit.extents, *rows);
  } else if (is_reduction(candidate)) {
    if (rows_of(candidate).example() < kFewestRows && product(fit.extents).example() > kSmallKernel)
      return std::nullopt;
    fit.split = axes_covering(fit.extents, rows_of(candidate));
  }
  return fit;
}

// The addresses at which a computation reads, over the axes `extents`.
std::set<std::pair<int, Sym>> loads_within(const Computation& computation, const Shape& extents) {
  const std::vector<Sym> own_axes = axes_within(computation.extents, extents);
  std::set<std::pair<int, Sym>> loads;
  for_each_node(computation.value, [&](const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Load)
      loads.emplace(node.id, substitute_axes(node.index, own_axes));
  });
  return loads;
}

class Fuser {
 public:
  Fuser(const LoopProgram& program, std::optional<int64_t> longest_mixed_row)
      : program_(program), longest_mixed_row_(longest_mixed_row), uses_(program.buffers.size()) {}

  std::vector<Launch> run() {
    writes_inputs_ = std::ranges::any_of(program_.steps, [&](const Step& step) {
      return std::ranges::any_of(accesses(step).writes, [&](int b) { return is_input(b); });
    });
    for (const Step* step : live_steps()) add(*step);
    for (Group& group : groups_) {
      if (Kernel* kernel = group.kernel()) finish(*kernel);
    }
    std::vector<Launch> launches;
    for (const int group : order_) launches.push_back(std::move(groups_[group].launch));
    // A whole step has no backward for its caller to run. Its phases only keep kernels apart.
    if (program_.tangents.empty() && program_.gradients.empty()) {
      for (Launch& launch : launches) launch.phase = Phase::Forward;
    }
    return launches;
  }

 private:
  // Uses before the last write are not kept: a step that follows that write follows them too.
  struct Uses {
    int writer = kNoGroup;     // the last group to write it
    std::vector<int> readers;  // since then
    bool is_shared = false;    // whether a step sees it other than through its only writer's kernel

    void read_by(int group) {
      is_shared = is_shared || group != writer;
      readers.push_back(group);
    }
    void written_by(int group) {
      is_shared = is_shared || writer != kNoGroup;
      writer = group;
      readers.clear();
    }
  };

  [[nodiscard]] bool is_temporary(int buffer) const {
    return program_.buffers[buffer].kind == Buffer::Kind::Temporary;
  }

  [[nodiscard]] bool is_input(int buffer) const {
    return program_.buffers[buffer].kind == Buffer::Kind::Input;
  }

  [[nodiscard]] std::vector<const Step*> live_steps() const {
    std::vector<bool> is_read(program_.buffers.size());
    std::vector<const Step*> live;
    for (const Step& step : std::views::reverse(program_.steps)) {
      const Accesses touched = accesses(step);
      const bool is_effect = step.node != nullptr && step.node->op().traits.effectful;
      if (!is_effect && std::ranges::all_of(touched.writes,
                                            [&](int b) { return is_temporary(b) && !is_read[b]; }))
        continue;
      for (const int buffer : touched.reads) is_read[buffer] = true;
      live.push_back(&step);
    }
    std::ranges::reverse(live);
    return live;
  }

  void add(const Step& step) {
    const Accesses touched = accesses(step);
    std::set<int> dependencies;
    std::set<int> overwritten;  // groups whose results this step replaces
    for (const int buffer : touched.reads) dependencies.insert(uses_[buffer].writer);
    for (const int buffer : touched.writes) {
      overwritten.insert(uses_[buffer].writer);
      dependencies.insert(uses_[buffer].readers.begin(), uses_[buffer].readers.end());
    }
    // A write to an input and a step that can fail keep their order, in kernels of their own.
    const bool checks = writes_inputs_ && can_fail(step);
    const bool writes = std::ranges::any_of(touched.writes, [&](int b) { return is_input(b); });
    if (checks) overwritten.insert(input_writers_.begin(), input_writers_.end());
    if (writes) overwritten.insert(checkers_.begin(), checkers_.end());
    dependencies.insert(overwritten.begin(), overwritten.end());
    dependencies.erase(kNoGroup);

    std::optional<Fit> best;
    const auto* computation = std::get_if<Computation>(&step.work);
    const int size = computation != nullptr ? code_size(*computation) : 0;
    if (computation != nullptr && (computation->kind == Kind::Map || is_reduction(*computation))) {
      for (const int candidate : candidates(touched, dependencies)) {
        if (overwritten.contains(candidate) || groups_[candidate].position < first_open_ ||
            groups_[candidate].launch.phase != step.phase ||
            groups_[candidate].launch.is_frozen != step.is_frozen ||
            groups_[candidate].code_size + size > kLargestCode)
          continue;
        const auto fit = try_to_join(candidate, *computation, dependencies);
        if (fit && (!best || fit->shared_bytes >= best->shared_bytes)) best = fit;
      }
    }
    const int group = best ? join(*best, *computation, dependencies) : start_group(step);
    if (computation == nullptr && std::get<RoutineCall>(step.work).is<BindSize>())
      first_open_ = std::ssize(order_);
    if (checks) checkers_.push_back(group);
    if (writes) input_writers_.push_back(group);
    dependencies.erase(group);
    groups_[group].code_size += size;
    groups_[group].dependencies.merge(dependencies);
    for (const int buffer : touched.reads) uses_[buffer].read_by(group);
    for (const int buffer : touched.writes) uses_[buffer].written_by(group);
  }

  [[nodiscard]] std::set<int> candidates(const Accesses& touched,
                                         const std::set<int>& dependencies) const {
    std::set<int> found = dependencies;
    if (groups_.empty()) return found;
    found.insert(order_.back());
    for (const int buffer : touched.reads) {
      for (const int reader : std::views::reverse(uses_[buffer].readers) | std::views::take(4)) {
        if (std::ssize(order_) - groups_[reader].position <= kFurthestSibling) found.insert(reader);
      }
    }
    return found;
  }

  // Joining moves a computation up to the kernel. What it needs from in between must move too.
  bool can_move_up_to(int target, const std::set<int>& dependencies) {
    const int limit = groups_[target].position;
    return std::ranges::all_of(dependencies, [&](int other) {
      Group& group = groups_[other];
      if (other == target || group.position < limit) return true;
      // A routine's result is large, so it is not computed much before it is needed.
      const Node* node = group.launch.node;
      const bool may_move =
          group.kernel() != nullptr || (group.position - limit <= kFurthestRoutine &&
                                        node != nullptr && node->is_pure() && !node->is_opaque);
      return may_move && std::ranges::all_of(group.dependencies, [&](int earlier) {
               return groups_[earlier].position < limit;
             });
    });
  }

  [[nodiscard]] bool mixes_too_long_rows(const Kernel& kernel, const Computation& candidate,
                                         const Fit& fit) const {
    const Member joining{candidate, 0, fit.is_per_row};
    const auto has = [&](bool (Member::*trait)() const) {
      return (joining.*trait)() || std::ranges::any_of(kernel.members, trait);
    };
    if (!longest_mixed_row_ || !has(&Member::reduces_columns) || !has(&Member::needs_whole_rows))
      return false;
    const Sym length = product(std::span(fit.extents).subspan(fit.split.value()));
    return !length.is_constant() || length.example() > *longest_mixed_row_;
  }

  std::optional<Fit> try_to_join(int group, const Computation& candidate,
                                 const std::set<int>& dependencies) {
    const Kernel* kernel = groups_[group].kernel();
    if (kernel == nullptr || kernel->members.size() >= kMostMembers) return std::nullopt;
    const Kind first = kernel->members.front().computation.kind;
    if (first == Kind::Scan || first == Kind::Scatter || !can_move_up_to(group, dependencies))
      return std::nullopt;
    std::optional<Fit> fit = align(*kernel, candidate);
    if (!fit || mixes_too_long_rows(*kernel, candidate, *fit)) return std::nullopt;
    fit->group = group;

    const auto loads = loads_within(candidate, fit->extents);
    const Sym written_at =
        substitute_axes(candidate.target->index, axes_within(candidate.extents, fit->extents));
    std::set<int> shared;
    for (const Member& member : kernel->members) {
      const Computation& producer = member.computation;
      for (const auto& load : loads_within(producer, fit->extents)) {
        if (loads.contains(load)) shared.insert(load.first);
        if (load.first != candidate.buffer()) continue;
        // What the candidate overwrites must be read just before, and nowhere else.
        if (candidate.kind != Kind::Map || load.second != written_at ||
            member.is_per_row != fit->is_per_row)
          return std::nullopt;
        fit->stage = std::max(fit->stage, member.stage);
        shared.insert(load.first);
      }
      for (const auto& [buffer, address] : loads) {
        if (buffer != member.buffer()) continue;
        const Sym stored_at =
            substitute_axes(producer.target->index, axes_within(producer.extents, fit->extents));
        const bool is_whole_row = producer.kind == Kind::Map && !member.is_per_row;
        if (producer.kind == Kind::ColumnReduce || address != stored_at ||
            (fit->is_per_row && is_whole_row))
          return std::nullopt;
        fit->stage =
            std::max(fit->stage, member.stage + (producer.kind == Kind::RowReduce ? 1 : 0));
        shared.insert(buffer);
      }
    }
    for (const int buffer : shared) fit->shared_bytes += program_.buffers[buffer].bytes().example();
    const int64_t elements = product(candidate.extents).example();
    // Small kernels are merged for the sake of having fewer.
    return fit->shared_bytes >= elements || elements <= kSmallKernel / 8 ? fit : std::nullopt;
  }

  int join(const Fit& fit, const Computation& computation, const std::set<int>& dependencies) {
    for (const int other : dependencies) {
      const int from = groups_[other].position;
      const int to = groups_[fit.group].position;
      if (from <= to) continue;
      std::rotate(order_.begin() + to, order_.begin() + from, order_.begin() + from + 1);
      for (int position = to; position <= from; ++position)
        groups_[order_[position]].position = position;
    }
    Kernel& kernel = *groups_[fit.group].kernel();
    kernel.extents = fit.extents;
    kernel.split = fit.split;
    kernel.members.push_back({computation, fit.stage, fit.is_per_row});
    return fit.group;
  }

  int start_group(const Step& step) {
    Launch launch{.phase = step.phase, .node = step.node, .is_frozen = step.is_frozen};
    if (const auto* computation = std::get_if<Computation>(&step.work)) {
      launch.work =
          Kernel{computation->extents,
                 computation->kind == Kind::Map ? std::nullopt : std::optional(computation->split),
                 {{*computation}}};
    } else {
      launch.work = std::get<RoutineCall>(step.work);
    }
    const auto group = static_cast<int>(groups_.size());
    groups_.push_back({std::move(launch), group});
    return order_.emplace_back(group);
  }

  void finish(Kernel& kernel) const {
    for (Member& member : kernel.members) {
      Computation& computation = member.computation;
      if (computation.extents != kernel.extents) {
        computation.reindex(kernel.extents, axes_within(computation.extents, kernel.extents));
      }
      member.is_stored = !is_temporary(member.buffer()) || uses_[member.buffer()].is_shared;
    }
    coalesce_axes(kernel);
  }

  const LoopProgram& program_;
  std::optional<int64_t> longest_mixed_row_;
  std::vector<Uses> uses_;
  std::vector<Group> groups_;
  std::vector<int> order_;
  bool writes_inputs_ = false;
  std::vector<int> input_writers_, checkers_;  // the groups that write inputs, and that can fail
  int64_t first_open_ = 0;  // the groups before it run before the latest size is known
};

}  // namespace

std::vector<Launch> fuse(const LoopProgram& program, std::optional<int64_t> longest_mixed_row) {
  return Fuser(program, longest_mixed_row).run();
}

}  // namespace graphopt

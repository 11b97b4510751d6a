#include "loops/in_place.h"

#include <algorithm>
#include <set>

namespace graphopt {
namespace {

using Rename = std::function<int(int)>;

bool has(const std::vector<int>& buffers, int buffer) {
  return std::ranges::count(buffers, buffer) > 0;
}

// If the step only copies a buffer, each element to the same address in another, the source buffer.
std::optional<int> copied_buffer(const Step& step) {
  const auto* copy = std::get_if<Computation>(&step.work);
  if (copy == nullptr || copy->kind != Computation::Kind::Map ||
      copy->value->kind != ExprNode::Kind::Load || !is_true(copy->value->guard) ||
      copy->value->index != copy->target->index) {
    return std::nullopt;
  }
  return copy->value->id;
}

// Whether the step reads `buffer` only at the address that it is writing, or not at all. It may
// then safely write to `buffer` itself.
bool reads_only_own_place(const Step& step, int buffer) {
  const auto* computation = std::get_if<Computation>(&step.work);
  if (!has(accesses(step).reads, buffer)) return true;
  if (computation == nullptr || computation->kind != Computation::Kind::Map) return false;
  bool only_own = true;
  for_each_node(computation->value, [&](const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Load && node.id == buffer)
      only_own = only_own && node.index == computation->target->index;
  });
  return only_own;
}

void rename(Step& step, const Rename& read, const Rename& written) {
  if (auto* computation = std::get_if<Computation>(&step.work)) {
    const auto edit = [&](ExprNode& node) {
      if (node.kind == ExprNode::Kind::Load) node.id = read(node.id);
    };
    const int target = written(computation->buffer());
    computation->value = rewrite(computation->value, edit);
    ExprNode store = *rewrite(computation->target, edit).get();
    store.id = target;
    computation->target = Expr(std::move(store));
    return;
  }
  std::get<RoutineCall>(step.work).rename_buffers(read, written);
}

class InPlace {
 public:
  explicit InPlace(LoopProgram& program)
      : program_(program), steps_(program.steps), users_(program.buffers.size()) {
    for (size_t step = 0; step < steps_.size(); ++step) {
      const Accesses touched = accesses(steps_[step]);
      for (const int buffer : touched.reads) users_[buffer].insert(step);
      for (const int buffer : touched.writes) users_[buffer].insert(step);
    }
  }

  void run() {
    for (size_t step = 0; step < steps_.size(); ++step) {
      const auto original = copied_buffer(steps_[step]);
      if (original && !compute_in_result(step, *original)) exchange(step, *original);
    }
    // The renaming leaves behind copies of a buffer onto itself.
    std::erase_if(steps_, [](const Step& step) {
      const auto original = copied_buffer(step);
      return original && *original == std::get<Computation>(step.work).buffer();
    });
  }

 private:
  [[nodiscard]] std::vector<size_t> writers_after(size_t step, int buffer) const {
    std::vector<size_t> writers;
    for (auto later = users_[buffer].upper_bound(step); later != users_[buffer].end(); ++later) {
      if (has(accesses(steps_[*later]).writes, buffer)) writers.push_back(*later);
    }
    return writers;
  }

  // Whether the writes to `copy`, which `step` fills from `original`, may go to `original` instead.
  // A temporary qualifies if no later step writes it. An input qualifies if exactly one later step
  // in this phase writes it, storing its final value. That store destroys the redirected values, so
  // it must come no earlier than the last use of `copy`, unless it stores `copy` itself.
  [[nodiscard]] bool may_be_overwritten(size_t step, int original, int copy) const {
    const std::vector<size_t> writers = writers_after(step, original);
    const Buffer::Kind kind = program_.buffers[original].kind;
    if (kind != Buffer::Kind::Input) return kind == Buffer::Kind::Temporary && writers.empty();
    if (writers.size() != 1) return false;
    const Step& last = steps_[writers[0]];
    const size_t last_use = *users_[copy].rbegin();
    return last.phase == steps_[step].phase && steps_[last_use].phase == last.phase &&
           reads_only_own_place(last, copy) &&
           (last_use <= writers[0] || copied_buffer(last) == copy);
  }

  // If the last use of the temporary `original` is `step`, which copies all of it to an output or a
  // gradient, makes the earlier steps compute it there. Returns whether it did.
  bool compute_in_result(size_t step, int original) {
    const auto& copying = std::get<Computation>(steps_[step].work);
    const int copy = copying.buffer();
    const Buffer& from = program_.buffers[original];
    const Buffer& to = program_.buffers[copy];
    if (from.kind != Buffer::Kind::Temporary ||
        (to.kind != Buffer::Kind::Output && to.kind != Buffer::Kind::Gradient) ||
        from.elements != to.elements || product(copying.extents) != to.elements ||
        *users_[original].rbegin() != step || *users_[copy].begin() != step ||
        steps_[*users_[original].begin()].phase != steps_[step].phase) {
      return false;
    }
    const Rename to_copy = [&](int buffer) { return buffer == original ? copy : buffer; };
    for (const size_t user : users_[original]) rename(steps_[user], to_copy, to_copy);
    users_[copy].merge(users_[original]);
    return true;
  }

  // Lets `original` and the copy that `step` makes of it trade roles: `original` receives the
  // updates, and the copy preserves the old values for the steps that still read them.
  void exchange(size_t step, int original) {
    const auto& copying = std::get<Computation>(steps_[step].work);
    const int copy = copying.buffer();
    const std::vector<size_t> updates = writers_after(step, copy);
    if (updates.empty() || program_.buffers[copy].kind != Buffer::Kind::Temporary ||
        *users_[copy].begin() != step ||
        product(copying.extents) != program_.buffers[original].elements ||
        product(copying.extents) + program_.buffers[copy].gaps != program_.buffers[copy].elements ||
        !may_be_overwritten(step, original, copy)) {
      return;
    }
    // From this step on, `original` no longer holds its old values.
    const size_t first_stale =
        updates[0] + (reads_only_own_place(steps_[updates[0]], original) ? 1 : 0);
    std::set<size_t> affected = users_[copy];
    affected.insert(users_[original].upper_bound(step), users_[original].end());
    affected.erase(step);
    const Rename to_original = [&](int buffer) { return buffer == copy ? original : buffer; };
    const Rename swapped = [&](int buffer) {
      return buffer == original ? copy : to_original(buffer);
    };
    // After the store of an input's final value, readers of the input want that value, and so keep
    // reading `original`.
    const std::vector<size_t> overwrites = writers_after(step, original);
    const size_t last_stale = overwrites.empty() ? steps_.size() : overwrites[0];
    for (const size_t later : affected) {
      const bool reads_old_value = first_stale <= later && later <= last_stale;
      rename(steps_[later], reads_old_value ? swapped : to_original, to_original);
      const Accesses touched = accesses(steps_[later]);
      for (const int buffer : {original, copy}) {
        users_[buffer].erase(later);
        if (has(touched.reads, buffer) || has(touched.writes, buffer)) users_[buffer].insert(later);
      }
    }
  }

  LoopProgram& program_;
  std::vector<Step>& steps_;
  std::vector<std::set<size_t>> users_;  // by buffer, the steps that touch it
};

}  // namespace

void update_in_place(LoopProgram& program) { InPlace(program).run(); }

}  // namespace graphopt

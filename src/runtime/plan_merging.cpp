// Which steps of a plan run inside a neighbour, as its epilogue or its prologue.
#include <algorithm>

#include "runtime/plan.h"
#include "runtime/prologue.h"

namespace graphopt::runtime {

void Plan::merge_steps() {
  for (size_t i = 0; i + 1 < steps_.size(); ++i) {
    const RoutinePointer& next = steps_[i + 1].routine;
    steps_[i].runs_next = next && next->is_epilogue() && steps_[i].routine->takes_epilogue();
  }
  for (int i = program_.frozen_steps; i < program_.steps.count; ++i) {
    const int user = i + (steps_[i].runs_next ? 2 : 1);
    if (user >= program_.steps.count || !can_be_prologue(i, user)) continue;
    steps_[i].is_deferred = steps_[user - 1].is_deferred = true;
    steps_[user].prologue = i;
  }
}

bool Plan::can_be_prologue(int step, int user) const {
  const RoutinePointer& product = steps_[step].routine;
  if (!product || !steps_[user].routine || program_.open_holder != nullptr ||
      product->packed_form().bytes == 0 ||
      !steps_[user].routine->takes_prologue(product->rows_on_request()))
    return false;
  const TensorEntry& between = tensors_of(step).back();
  const TensorEntry& source = tensors_of(user).front();
  if (between.storage != Storage::Arena || source.storage != Storage::Arena ||
      source.index != between.index || program_.allocations[between.index].last_step != user ||
      program_.allocations[between.index].first_step != step)
    return false;
  // Rows at the border between two threads are computed twice, so nothing else may be written.
  const auto is_read_or_between = [&](const TensorEntry& tensor) {
    return tensor.storage == Storage::Arena
               ? tensor.index == between.index ||
                     program_.allocations[tensor.index].first_step < step
               : tensor.storage != Storage::Output;
  };
  return tensors_of(user - 1).size() <= Prologue::kMostTensors &&
         std::ranges::all_of(tensors_of(user - 1), is_read_or_between);
}

void Plan::hold_for_prologues(std::vector<ArenaBlock>& allocations) const {
  for (int user = 0; user < program_.steps.count; ++user) {
    const int first = steps_[user].prologue;
    if (first < 0) continue;
    for (int step = first; step < user; ++step) {
      for (const TensorEntry& tensor : tensors_of(step)) {
        if (tensor.storage != Storage::Arena) continue;
        allocations[tensor.index].last_step = std::max(allocations[tensor.index].last_step, user);
      }
    }
    allocations[tensors_of(user).front().index].bytes = 0;
  }
}

Prologue Plan::prologue_of(int user, Run& run) const {
  const int first = steps_[user].prologue;
  const int between = tensors_of(user).front().index;
  Prologue prologue{.packed = packed_for(first, run.call)};
  for (int step = first; step < user; ++step) {
    Prologue::Step& part = step == first ? prologue.product : prologue.epilogue;
    part.routine = steps_[step].routine.get();
    find_tensors(step, run, part.data.data());
    for (uint32_t bit = 1; const TensorEntry& tensor : tensors_of(step)) {
      if (tensor.storage == Storage::Arena && tensor.index == between) part.result_slots |= bit;
      bit <<= 1U;
    }
  }
  return prologue;
}

}  // namespace graphopt::runtime

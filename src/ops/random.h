// Random ops as pure functions of a key. See targets/draw_keys.h for where the keys come from.
#pragma once

#include <string_view>
#include <vector>

#include "graphopt/builder.h"

namespace graphopt::ops {

// The names of the ops that can take their numbers from a key, and of the ops that they become.
std::vector<std::string_view> drawing_ops();

// Whether the node draws numbers that a key can give.
bool can_draw_from_key(const Node& node);

// The results of such a call, from a key of type i64[]. Their strides may differ from the call's.
std::vector<Value*> draw_from_key(Builder& builder, const Call& call, Value* key);

}  // namespace graphopt::ops

// What a target says of an op, together with the targets that it extends.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/target.h"

namespace graphopt::targets {

// Whether `name` is the op's, that of all its overloads, or "*".
bool names(std::string_view name, const Op& op);

// Throws an InputError for a name that PyTorch does not have. A custom op's cannot be checked,
// since its schema may come with the graph.
void check_name(std::string_view name, OpTable& ops);

// The target's own come first.
std::vector<const NativeOp*> natives_for(const Target& target, const Op& op);
// And after those, the op's own kernels for the target's device.
std::vector<const NativeOp*> natives_with_kernels(const Target& target, const Op& op);
bool forbids(const Target& target, const Op& op);
// Whether the target's first choice for the op is generated code.
bool generates(const Target& target, const Op& op);
bool has_fallback(const Target& target);
bool is_built_in(const Target& target);
std::string backend_of(const Target& target);

// Whether the target asks for the node as it is, so that calling it is no fallback.
bool takes_whole(const Target& target, const Node& node);

// The ops that the target asks for by name, without their overloads: "aten.add".
std::vector<std::string> wanted_ops(const Target& target);

void declare_ops(const Target& target, OpTable& ops);

}  // namespace graphopt::targets

#include "targets/queries.h"

#include <algorithm>
#include <set>

#include "support/format.h"

namespace graphopt::targets {
namespace {

std::vector<const Target*> with_bases(const Target& target) {
  std::vector<const Target*> chain = {&target};
  while (chain.back()->base) chain.push_back(chain.back()->base.get());
  return chain;
}

}  // namespace

bool names(std::string_view name, const Op& op) {
  if (name == "*" || canonical_op_name(name) == op.name()) return true;
  return !name.ends_with(".default") && canonical_op_name(name).ends_with(".default") &&
         op_family(name) == op.family();
}

void check_name(std::string_view name, OpTable& ops) {
  const std::string full = canonical_op_name(name);
  const bool is_custom = full.find('.') != std::string::npos && !full.starts_with("aten.") &&
                         !full.starts_with("prims.") && !full.starts_with("graphopt.");
  if (name == "*" || is_custom || !ops.overloads(name).empty()) return;
  try {
    ops.get(name);
  } catch (const InputError&) {
    fail(
        "unknown op '{}'\n  help: one that has no default overload needs the overload's name, as "
        "in aten.isin.Tensor_Tensor",
        name);
  }
}

std::vector<const NativeOp*> natives_for(const Target& target, const Op& op) {
  std::vector<const NativeOp*> found;
  for (const Target* level : with_bases(target)) {
    for (const NativeOp& native : level->native) {
      if (names(native.op, op)) found.push_back(&native);
    }
  }
  return found;
}

std::vector<const NativeOp*> natives_with_kernels(const Target& target, const Op& op) {
  std::vector<const NativeOp*> found = natives_for(target, op);
  for (const auto& kernel : op.kernels) {
    if (kernel->function->device == backend_of(target)) found.push_back(kernel.get());
  }
  return found;
}

bool forbids(const Target& target, const Op& op) {
  return std::ranges::any_of(with_bases(target), [&](const Target* level) {
    return std::ranges::any_of(level->forbidden,
                               [&](const std::string& name) { return names(name, op); });
  });
}

bool generates(const Target& target, const Op& op) {
  const std::vector<const NativeOp*> natives = natives_for(target, op);
  return !natives.empty() && natives.front()->is_generated && !forbids(target, op);
}

bool has_fallback(const Target& target) {
  return std::ranges::any_of(with_bases(target), &Target::has_fallback);
}

bool is_built_in(const Target& target) {
  return &target == cpu_target().get() || &target == cuda_target().get();
}

std::string backend_of(const Target& target) {
  if (!target.backend.empty()) return target.backend;
  return target.base ? backend_of(*target.base) : "cpu";
}

bool takes_whole(const Target& target, const Node& node) {
  return std::ranges::any_of(natives_for(target, node.op()), [&](const NativeOp* native) {
    return !native->is_generated && native->kernel.empty() && !native->build &&
           (!native->objection || native->objection(node.call()).empty());
  });
}

std::vector<std::string> wanted_ops(const Target& target) {
  std::set<std::string> wanted;
  for (const Target* level : with_bases(target)) {
    for (const NativeOp& native : level->native) {
      if (native.op != "*") wanted.insert(op_family(native.op));
    }
  }
  return {wanted.begin(), wanted.end()};
}

void declare_ops(const Target& target, OpTable& ops) {
  if (target.base) declare_ops(*target.base, ops);
  for (const Op& op : target.ops) {
    const Op* known = ops.find(op.name());
    if (known != nullptr && known->schema.parameters.size() != op.schema.parameters.size()) {
      fail("target '{}' declares {}, but the op is declared already as {}", target.name,
           op.schema.text, known->schema.text);
    }
    ops.add(op);
  }
}

}  // namespace graphopt::targets

#include "frontend/torch/script_containers.h"

#include <algorithm>

#include "frontend/torch/script_numbers.h"
#include "support/format.h"

namespace graphopt::readers {

bool run_container_node(torch::jit::Node& node, torch::jit::Stack& stack) {
  namespace prim = c10::prim;
  using c10::ivalue::Tuple;
  const c10::Symbol kind = node.kind();
  const auto type = [&] { return node.output()->type(); };
  if (kind == prim::ListConstruct) {
    c10::impl::GenericList list(type()->containedType(0));
    for (const c10::IValue& item : stack) list.push_back(item);
    stack = {list};
  } else if (kind == prim::DictConstruct) {
    c10::impl::GenericDict dict(type()->containedType(0), type()->containedType(1));
    for (size_t i = 0; i + 1 < stack.size(); i += 2) dict.insert_or_assign(stack[i], stack[i + 1]);
    stack = {dict};
  } else if (kind == prim::TupleConstruct) {
    // Otherwise a tuple finds its type in its tensors' sizes, which must then be fixed.
    stack = {Tuple::createNamed(stack, type())};
  } else if (kind == prim::ListUnpack) {
    stack = stack[0].toListRef().vec();
    if (stack.size() != node.outputs().size())
      fail("{} values are unpacked into {}", stack.size(), node.outputs().size());
  } else if (kind == prim::TupleSlice) {
    const auto items = stack[0].toTupleRef().elements().asArrayRef();
    const int64_t start = node.i(c10::attr::beg);
    stack = {Tuple::createNamed(items.slice(start, node.i(c10::attr::end) - start).vec(), type())};
  } else if (kind == prim::CreateObject) {
    const auto class_type = type()->expect<c10::ClassType>();
    stack = {
        c10::ivalue::Object::create(c10::StrongTypePtr(class_type->compilation_unit(), class_type),
                                    class_type->numAttributes())};
  } else if (kind == prim::isinstance) {
    const c10::TypePtr found =
        stack[0].isTensor() ? c10::TensorType::get() : with_plain_number(stack[0]).type();
    stack = {std::ranges::any_of(node.tys(c10::attr::types),
                                 [&](const c10::TypePtr& x) { return found->isSubtypeOf(*x); })};
  } else {
    return false;
  }
  return true;
}

}  // namespace graphopt::readers

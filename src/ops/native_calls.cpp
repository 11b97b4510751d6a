#include "ops/native_calls.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "graphopt/kernel.h"
#include "ir/dlpack_types.h"
#include "loops/lowering.h"
#include "ops/mutation.h"
#include "support/format.h"

namespace graphopt::ops {
namespace {

class CallWriter {
 public:
  CallWriter(Lowering& lowering, const Node& node)
      : lowering_(lowering), node_(node), written_(place_written_operands(lowering, node)) {}

  RoutineCall run(std::shared_ptr<const NativeFunction> function) {
    for (size_t i = 0; i < node_.args().size(); ++i)
      pending_.push_back({&node_.args()[i], &node_.op().schema.parameters[i], updates_before(i)});
    routine_.argument_count = static_cast<int>(pending_.size());
    for (; !pending_.empty(); pending_.pop_front()) add(pending_.front(), *function);
    for (const Value* result :
         std::span(node_.results()).first(node_.results().size() - written_.size())) {
      if (result == nullptr) fail<UnsupportedError>("a kernel's result cannot be None");
      routine_.results.emplace_back(lowering_.allocate(result));
    }
    std::vector<int> updates;
    std::ranges::transform(written_, std::back_inserter(updates), &Strided::buffer);
    return {.description = std::move(routine_),
            .updates = std::move(updates),
            .function = std::move(function)};
  }

 private:
  struct Item {
    const Arg* arg;
    const Parameter* parameter;
    size_t update;  // its place among the written tensors, if it is one
  };

  // How many tensors are written among the first `count` arguments.
  [[nodiscard]] size_t updates_before(size_t count) const {
    size_t updates = 0;
    for (size_t i = 0; i < count; ++i) {
      if (node_.op().schema.parameters[i].is_written)
        node_.args()[i].for_each_value([&](const Value*) { ++updates; });
    }
    return updates;
  }

  void emit(int kind, const Sym& integer = 0) {
    routine_.kinds.push_back(kind);
    routine_.integers.push_back(integer);
  }

  void add(const Item& item, const NativeFunction& function) {
    const Arg& arg = *item.arg;
    const Parameter& parameter = *item.parameter;
    if (arg.is_none()) return emit(GRAPHOPT_NONE);
    if (arg.is<Value*>()) {
      routine_.arguments.emplace_back(parameter.is_written
                                          ? written_[item.update]
                                          : lowering_.operand(arg.as<Value*>(), Layout::Declared));
      return emit(GRAPHOPT_TENSOR);
    }
    if (arg.is<Arg::List>() && !function.is_tvm_ffi) {
      for (size_t update = item.update; const Arg& element : arg.as<Arg::List>()) {
        pending_.push_back({&element, &parameter, update});
        if (element.is<Value*>()) ++update;
      }
      return emit(GRAPHOPT_LIST, std::ssize(arg.as<Arg::List>()));
    }
    if (parameter.type == "Tensor" || !add_plain(arg, parameter))
      fail<UnsupportedError>("the kernel {} cannot be given {} as '{}'", function.symbol, arg,
                             parameter.name);
  }

  bool add_plain(const Arg& arg, const Parameter& parameter) {
    if (arg.is<Real>() || (arg.is_number() && parameter.type.ends_with("loat"))) {
      routine_.reals.push_back(arg.to_real());
      emit(GRAPHOPT_REAL);
    } else if (arg.is<bool>()) {
      emit(GRAPHOPT_BOOL, static_cast<int64_t>(arg.as<bool>()));
    } else if (arg.is<Sym>()) {
      emit(GRAPHOPT_INT, arg.as<Sym>());
    } else if (arg.is<DType>()) {
      emit(GRAPHOPT_DTYPE, int64_t{std::bit_cast<uint32_t>(to_dlpack(arg.as<DType>()))});
    } else if (arg.is<std::string>() || arg.is<Tag>()) {
      const std::string& whole = arg.is<Tag>() ? arg.as<Tag>().name : arg.as<std::string>();
      const std::string text = whole.substr(0, whole.find('\0'));
      routine_.texts += text;
      emit(GRAPHOPT_TEXT, std::ssize(text));
    } else {
      return false;
    }
    return true;
  }

  Lowering& lowering_;
  const Node& node_;
  std::vector<Strided> written_;
  std::deque<Item> pending_;
  Routines::NativeCall routine_;
};

}  // namespace

void lower_natively(Lowering& lowering, const Node& node,
                    std::shared_ptr<const NativeFunction> function) {
  lowering.call(CallWriter(lowering, node).run(std::move(function)));
}

}  // namespace graphopt::ops

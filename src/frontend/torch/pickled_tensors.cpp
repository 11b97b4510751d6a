#include "frontend/torch/pickled_tensors.h"

#include <map>
#include <ranges>

#include "ir/expression_parser.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

[[noreturn]] void fail_as_malformed_pickle() { fail("its pickle is malformed"); }

// Of "torch FloatStorage", or of "torch uint16" for a dtype that has no storage class.
DType pickled_dtype(const std::string& global) {
  using enum DType;
  static const std::map<std::string, DType, std::less<>> storages = {
      {"ByteStorage", U8},      {"CharStorage", I8},    {"ShortStorage", I16},
      {"IntStorage", I32},      {"LongStorage", I64},   {"HalfStorage", F16},
      {"FloatStorage", F32},    {"DoubleStorage", F64}, {"BoolStorage", Bool},
      {"BFloat16Storage", BF16}};
  const std::string name = global.substr(global.find(' ') + 1);
  const auto dtype = storages.contains(name) ? storages.at(name) : parse_dtype(name);
  if (!dtype) fail<UnsupportedError>("the dtype of {} is not supported", name);
  return *dtype;
}

}  // namespace

// The opcodes of protocol 2, which torch.save writes.
class PickledTensors::Parser {
 public:
  Parser(std::string_view bytes, std::vector<Object>& objects) : rest_(bytes), objects_(objects) {}

  size_t run() {
    for (char code = 0; (code = take(1)[0]) != '.';) {
      if (!read_value(code) && !read_container(code) && !read_reference(code))
        fail<UnsupportedError>("its pickle has the opcode {:#x}", static_cast<uint8_t>(code));
    }
    return pop(1)[0];
  }

 private:
  bool read_value(char code) {
    switch (code) {
      case 'N':     // NONE
      case '\x88':  // NEWTRUE
      case '\x89':  // NEWFALSE
        return push({.number = code == '\x88' ? 1 : 0});
      case 'K':  // BININT1
        return push({.number = take_unsigned(1)});
      case 'M':  // BININT2
        return push({.number = take_unsigned(2)});
      case 'J':  // BININT
        return push({.number = static_cast<int32_t>(take_unsigned(4))});
      case '\x8a':  // LONG1. Only sizes matter, which are not negative.
        return push({.number = take_unsigned(take_unsigned(1))});
      case 'G':  // BINFLOAT
        take(sizeof(double));
        return push({});
      case 'X':  // BINUNICODE
        return push({.text = std::string(take(take_unsigned(4)))});
      case 'c': {  // GLOBAL
        const std::string module = take_line();
        return push({.text = module + " " + take_line()});
      }
      default:
        return false;
    }
  }

  bool read_container(char code) {
    switch (code) {
      case '(':  // MARK
        marks_.push_back(stack_.size());
        return true;
      case ')':  // EMPTY_TUPLE
      case ']':  // EMPTY_LIST
      case '}':  // EMPTY_DICT
        return push({});
      case 't':  // TUPLE
        return push({.items = pop_to_mark()});
      case '\x85':  // TUPLE1
        return push({.items = pop(1)});
      case '\x86':  // TUPLE2
      case 'R':     // REDUCE
      case '\x81':  // NEWOBJ
        return push({.items = pop(2)});
      case '\x87':  // TUPLE3
        return push({.items = pop(3)});
      case 'a':  // APPEND
      case 'b':  // BUILD
        return extend(pop(1));
      case 's':  // SETITEM
        return extend(pop(2));
      case 'e':  // APPENDS
      case 'u':  // SETITEMS
        return extend(pop_to_mark());
      default:
        return false;
    }
  }

  bool read_reference(char code) {
    switch (code) {
      case '\x80':  // PROTO
        take(1);
        return true;
      case 'Q':  // BINPERSID. A storage stays the tuple that describes it.
        return true;
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        memo_[take_unsigned(code == 'q' ? 1 : 4)] = top();
        return true;
      case 'h':    // BINGET
      case 'j': {  // LONG_BINGET
        const auto found = memo_.find(take_unsigned(code == 'h' ? 1 : 4));
        if (found == memo_.end()) fail_as_malformed_pickle();
        stack_.push_back(found->second);
        return true;
      }
      default:
        return false;
    }
  }

  std::string_view take(size_t count) {
    if (count > rest_.size()) fail_as_malformed_pickle();
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  std::string take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return std::string(line);
  }
  int64_t take_unsigned(size_t count) {
    uint64_t value = 0;
    for (const char byte : take(count) | std::views::reverse)
      value = value << 8U | static_cast<uint8_t>(byte);
    return static_cast<int64_t>(value);
  }

  bool push(Object object) {
    stack_.push_back(objects_.size());
    objects_.push_back(std::move(object));
    return true;
  }
  bool extend(const std::vector<size_t>& more) {
    std::vector<size_t>& items = objects_[top()].items;
    items.insert(items.end(), more.begin(), more.end());
    return true;
  }
  [[nodiscard]] size_t top() const {
    if (stack_.empty()) fail_as_malformed_pickle();
    return stack_.back();
  }
  std::vector<size_t> pop(size_t count) {
    if (count > stack_.size()) fail_as_malformed_pickle();
    std::vector<size_t> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }
  std::vector<size_t> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) fail_as_malformed_pickle();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  std::string_view rest_;
  std::vector<Object>& objects_;
  std::vector<size_t> stack_;
  std::vector<size_t> marks_;
  std::map<int64_t, size_t> memo_;
};

PickledTensors::PickledTensors(std::string bytes) : archive_(Archive::in_memory(std::move(bytes))) {
  root_ = Parser(archive_.read("data.pkl"), objects_).run();
}

const PickledTensors::Object& PickledTensors::item(const Object& holder, size_t index) const {
  if (index >= holder.items.size()) fail_as_malformed_pickle();
  return objects_[holder.items[index]];
}

const PickledTensors::Object* PickledTensors::arguments_of(const Object& object,
                                                           std::string_view function) const {
  return !object.items.empty() && item(object, 0).text == function ? &item(object, 1) : nullptr;
}

const PickledTensors::Object& PickledTensors::attribute(const Object& wrapper,
                                                        std::string_view name) const {
  // Its arguments are a function, a class, the function's arguments, and the attributes.
  if (const Object* call = arguments_of(wrapper, "torch._tensor _rebuild_from_type_v2")) {
    const Object& attributes = item(*call, 3);
    for (size_t i = 0; i < attributes.items.size(); i += 2) {
      if (item(attributes, i).text == name) return item(attributes, i + 1);
    }
  }
  fail<UnsupportedError>("its pickle has no attribute '{}' that can be read as data", name);
}

PickledTensors::Part PickledTensors::as_part(const Object& tensor) const {
  // Both take a storage, an offset, sizes, strides, requires_grad and hooks. The second then takes
  // a dtype, and either may end with the bits of a lazily negated or conjugated tensor.
  constexpr size_t kCommon = 6;
  const Object* with_dtype = arguments_of(tensor, "torch._utils _rebuild_tensor_v3");
  const Object* call = arguments_of(tensor, "torch._utils _rebuild_tensor_v2");
  if (with_dtype != nullptr) call = with_dtype;
  if (call == nullptr || call->items.size() != kCommon + (with_dtype != nullptr ? 1 : 0))
    fail<UnsupportedError>("it is not a plain tensor");
  const Object& storage = item(*call, 0);
  const Object& dtype = with_dtype != nullptr ? item(*call, kCommon) : item(storage, 1);
  const auto numbers = [&](const Object& tuple) {
    Shape values;
    for (const size_t each : tuple.items) values.emplace_back(objects_[each].number);
    return values;
  };
  TensorType type{pickled_dtype(dtype.text), numbers(item(*call, 2)), numbers(item(*call, 3)),
                  item(*call, 1).number, item(storage, 3).text};
  check_type(type);
  return {std::move(type), "data/" + item(storage, 2).text};
}

PickledTensors::Part PickledTensors::part(std::string_view path) const {
  const Object* object = &objects_[root_];
  for (const auto name : std::views::split(path, '.')) {
    object = &attribute(*object, std::string_view(name.begin(), name.end()));
    if (const Object* call = arguments_of(*object, "torch._utils _rebuild_parameter"))
      object = &item(*call, 0);
  }
  return as_part(*object);
}

}  // namespace graphopt::readers

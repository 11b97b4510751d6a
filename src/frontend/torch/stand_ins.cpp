#include "frontend/torch/stand_ins.h"

#include "bridge/dtypes.h"
#include "ops/shapes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

[[noreturn]] void fail_as_symbolic(const std::string& what) {
  fail<UnsupportedError>("it needs fixed sizes, but has {}\n  help: fix them with --shape", what);
}

// PyTorch's kernels treat sizes of 0 and 1 apart only to save work, and what they do for larger
// sizes is right for those too. torch.export relies on the same.
Truth prove_for_large_sizes(const Condition& condition) {
  return prove(condition.substitute([](const Atom& atom) -> std::optional<Sym> {
    if (atom.bounds.min >= 2 || atom.bounds.min < 0 || atom.bounds.max < 2) return std::nullopt;
    return Sym::symbol(atom.name, {2, atom.bounds.max}, std::max<int64_t>(atom.example, 2));
  }));
}

class NumberNode final : public c10::SymNodeImpl {
 public:
  NumberNode(Recorder& recorder, Number number) : recorder_(recorder), number_(std::move(number)) {}

  static Number of(const c10::SymNode& node) {
    if (const auto* own = dynamic_cast<const NumberNode*>(node.get())) return own->number_;
    if (node->is_bool()) return constant_truth(node->bool_());
    return Sym(node->int_());
  }

  bool is_int() override { return std::holds_alternative<Sym>(number_); }
  bool is_bool() override { return std::holds_alternative<Condition>(number_); }
  bool is_float() override { return std::holds_alternative<Real>(number_); }
  bool has_hint() override { return true; }
  std::string str() override {
    return std::visit([](const auto& number) { return to_string(number); }, number_);
  }

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define GRAPHOPT_BINARY(method, name)                       \
  c10::SymNode method(const c10::SymNode& other) override { \
    return apply(name, {number_, of(other)});               \
  }
#define GRAPHOPT_UNARY(method, name) \
  c10::SymNode method() override { return apply(name, {number_}); }
  GRAPHOPT_BINARY(add, "add")
  GRAPHOPT_BINARY(sub, "sub")
  GRAPHOPT_BINARY(mul, "mul")
  GRAPHOPT_BINARY(truediv, "truediv")
  GRAPHOPT_BINARY(pow, "pow")
  GRAPHOPT_BINARY(floordiv, "floordiv")
  GRAPHOPT_BINARY(mod, "mod")
  GRAPHOPT_BINARY(eq, "eq")
  GRAPHOPT_BINARY(ne, "ne")
  GRAPHOPT_BINARY(gt, "gt")
  GRAPHOPT_BINARY(lt, "lt")
  GRAPHOPT_BINARY(le, "le")
  GRAPHOPT_BINARY(ge, "ge")
  GRAPHOPT_BINARY(sym_min, "min")
  GRAPHOPT_BINARY(sym_max, "max")
  GRAPHOPT_BINARY(sym_or, "or")
  GRAPHOPT_BINARY(sym_and, "and")
  GRAPHOPT_UNARY(ceil, "ceil")
  GRAPHOPT_UNARY(floor, "floor")
  GRAPHOPT_UNARY(neg, "neg")
  GRAPHOPT_UNARY(sym_not, "not")
  GRAPHOPT_UNARY(sym_float, "float")
#undef GRAPHOPT_BINARY
#undef GRAPHOPT_UNARY
  // NOLINTEND(bugprone-macro-parentheses)

  c10::SymNode clone() override { return with(number_); }
  c10::SymNode wrap_int(int64_t value) override { return with(Sym(value)); }
  c10::SymNode wrap_float(double value) override { return with(Real(value)); }
  c10::SymNode wrap_bool(bool value) override { return with(constant_truth(value)); }

  std::optional<int64_t> maybe_as_int() override {
    const Sym* value = std::get_if<Sym>(&number_);
    return value != nullptr && value->is_constant() ? std::optional(value->example())
                                                    : std::nullopt;
  }
  int64_t int_() override {
    if (!maybe_as_int()) fail_as_symbolic(str());
    return *maybe_as_int();
  }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override {
    if (!std::get<Real>(number_).is_constant()) fail_as_symbolic(str());
    return std::get<Real>(number_).example();
  }

  bool bool_() override {
    const Truth truth = prove_for_large_sizes(condition());
    return truth != Truth::Unknown ? truth == Truth::Yes : recorder_.assume(condition(), reason());
  }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  bool guard_or_false(const char* /*file*/, int64_t /*line*/) override { return guard_or(false); }
  bool guard_or_true(const char* /*file*/, int64_t /*line*/) override { return guard_or(true); }
  bool statically_known_true(const char* /*file*/, int64_t /*line*/) override {
    return always(condition());
  }
  bool expect_true(const char* /*file*/, int64_t /*line*/) override {
    if (condition().example()) recorder_.graph().require(condition(), reason());
    return condition().example();
  }

 private:
  [[nodiscard]] c10::SymNode with(Number number) const {
    return c10::make_intrusive<NumberNode>(recorder_, std::move(number));
  }
  c10::SymNode apply(std::string_view name, std::initializer_list<Number> operands) {
    const std::optional<Number> result = compute(name, operands);
    if (!result) fail_as_symbolic(str());
    return with(*result);
  }
  [[nodiscard]] const Condition& condition() const { return std::get<Condition>(number_); }
  [[nodiscard]] std::string reason() const {
    const std::string& source = recorder_.origin.source;
    return fmt::format("the op at {} needs certain sizes", source.empty() ? "some line" : source);
  }
  bool guard_or(bool otherwise) {
    const bool is_open =
        recorder_.depends_on_data(condition()) && prove(condition()) == Truth::Unknown;
    return is_open ? otherwise : bool_();
  }

  Recorder& recorder_;
  Number number_;
};

c10::SymInt to_sym_int(Recorder& recorder, const Sym& value) {
  if (value.is_constant()) return value.example();
  return c10::SymInt(c10::SymNode(c10::make_intrusive<NumberNode>(recorder, value)));
}

class StandIn final : public c10::TensorImpl {
 public:
  StandIn(Recorder& recorder, Value* value)
      : TensorImpl(c10::DispatchKeySet(c10::DispatchKey::CPU),
                   c10::scalarTypeToTypeMeta(to_torch(value->type().dtype)),
                   c10::Device(recorder.derivative_device ? "cpu" : value->type().device)),
        recorder_(recorder) {
    // With the Python key, autograd's formulas take the paths that read no tensor's elements.
    if (recorder.derivative_device) key_set_ = key_set_.add(c10::DispatchKey::Python);
    bind(value);
  }

  // Autograd saves an op's results as such copies.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool /*may_change*/) const override {
    auto copy = c10::make_intrusive<StandIn>(recorder_, value_);
    copy->set_version_counter(version);
    return copy;
  }
  // NOLINTNEXTLINE(cppcoreguidelines-rvalue-reference-param-not-moved)
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(version, may_change);
  }

  [[nodiscard]] Value* value() const { return value_; }

  void bind(Value* value) {
    value_ = value;
    const auto convert = [&](const Shape& values) {
      std::vector<c10::SymInt> converted;
      for (const Sym& each : values) converted.push_back(to_sym_int(recorder_, each));
      return converted;
    };
    set_sizes_and_strides(convert(type().sizes), convert(type().strides),
                          to_sym_int(recorder_, type().offset));
  }

 private:
  [[nodiscard]] const TensorType& type() const { return value_->type(); }

  // These are asked only if a size is symbolic. The default answers would add needless guards.
  [[nodiscard]] c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override {
    const int rank = type().rank();
    if (format == at::MemoryFormat::Contiguous || format == at::MemoryFormat::Preserve)
      return is_dense(type(), row_major(rank));
    return has_rank_of(format) && is_dense(type(), channels_last(rank));
  }
  [[nodiscard]] bool is_strides_like_custom(at::MemoryFormat format) const override {
    return has_rank_of(format) && ops::suggested_order(type()) == channels_last(type().rank());
  }
  [[nodiscard]] bool has_rank_of(at::MemoryFormat format) const {
    return type().rank() == (format == at::MemoryFormat::ChannelsLast ? 4 : 5);
  }
  [[nodiscard]] c10::SymBool sym_is_non_overlapping_and_dense_custom() const override {
    return is_dense(type());
  }

  [[nodiscard]] int64_t fixed(const Sym& value) const {
    if (!value.is_constant()) fail_as_symbolic(to_string(type()));
    return value.example();
  }
  c10::IntArrayRef fixed(const Shape& values, std::vector<int64_t>& room) const {
    room.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) room[i] = fixed(values[i]);
    return room;
  }
  [[nodiscard]] int64_t size_custom(int64_t dim) const override {
    return fixed(type().sizes[c10::maybe_wrap_dim(dim, type().rank(), false)]);
  }
  c10::IntArrayRef sizes_custom() const override { return fixed(type().sizes, fixed_sizes_); }
  c10::IntArrayRef strides_custom() const override { return fixed(type().strides, fixed_strides_); }
  [[nodiscard]] int64_t numel_custom() const override { return fixed(type().numel()); }
  [[nodiscard]] int64_t storage_offset_custom() const override { return fixed(type().offset); }

  Recorder& recorder_;
  Value* value_ = nullptr;
  mutable std::vector<int64_t> fixed_sizes_;
  mutable std::vector<int64_t> fixed_strides_;
};

}  // namespace

at::Tensor stand_in(Recorder& recorder, Value* value) {
  return at::detail::make_tensor<StandIn>(recorder, value);
}

Value* value_behind(const at::Tensor& tensor) {
  const auto* own = dynamic_cast<const StandIn*>(tensor.unsafeGetTensorImpl());
  return own != nullptr ? own->value() : nullptr;
}

void rebind(const at::Tensor& tensor, Value* value) {
  auto* own = dynamic_cast<StandIn*>(tensor.unsafeGetTensorImpl());
  if (own == nullptr) fail<UnsupportedError>("the shape of a stored tensor is changed in place");
  own->bind(value);
}

c10::IValue stand_in(Recorder& recorder, const Number& number) {
  const c10::SymNode node = c10::make_intrusive<NumberNode>(recorder, number);
  if (const auto* integer = std::get_if<Sym>(&number)) return to_sym_int(recorder, *integer);
  if (const auto* real = std::get_if<Real>(&number))
    return real->is_constant() ? c10::IValue(real->example()) : c10::IValue(c10::SymFloat(node));
  const std::optional<Arg> decided = to_arg(number);
  return decided ? c10::IValue(decided->as<bool>()) : c10::IValue(c10::SymBool(node));
}

std::optional<Number> number_behind(const c10::IValue& value) {
  if (value.isInt()) return Sym(value.toInt());
  if (value.isDouble()) return Real(value.toDouble());
  if (value.isBool()) return constant_truth(value.toBool());
  if (value.isSymInt()) return NumberNode::of(value.toSymInt().toSymNode());
  if (value.isSymFloat()) return NumberNode::of(value.toSymFloat().toSymNodeImpl());
  if (value.isSymBool()) return NumberNode::of(value.toSymBool().toSymNodeImpl());
  return std::nullopt;
}

DType from_torch(c10::ScalarType dtype) {
  const auto* found = std::ranges::find(bridge::dtypes, dtype, &bridge::Dtype::torch);
  const auto known = found != bridge::dtypes.end() ? parse_dtype(found->name) : std::nullopt;
  if (!known) fail<UnsupportedError>("the dtype {} is not supported", c10::toString(dtype));
  return *known;
}

c10::ScalarType to_torch(DType dtype) { return bridge::to_torch(torch_name(dtype)); }

TensorType type_of(const at::Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized())
    fail<UnsupportedError>("sparse, nested and quantized tensors are not supported");
  return {from_torch(tensor.scalar_type()), Shape(tensor.sizes().begin(), tensor.sizes().end()),
          Shape(tensor.strides().begin(), tensor.strides().end()), tensor.storage_offset()};
}

}  // namespace graphopt::readers

// Reads a TorchScript file: makes its inputs from the hints, runs it, and collects its results.
#include <c10/core/GradMode.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>

#include <algorithm>
#include <array>

#include "frontend/shape_hints.h"
#include "frontend/torch/archive.h"
#include "frontend/torch/conventions.h"
#include "frontend/torch/script_interpreter.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

namespace jit = torch::jit;
using c10::IValue;
using c10::TypeKind;

// What named sizes are tried at, until the model accepts them.
constexpr std::array<int64_t, 8> kExampleSizes = {64, 224, 32, 16, 8, 256, 384, 512};

// A tensor or a number among the arguments.
struct Leaf {
  std::string label;
  c10::TypePtr type;
  std::optional<IValue> default_value;
  IValue traced;  // what the trace was made with, if the file says
};

struct Described {
  IValue value;
  Json description;
};

class ScriptReader {
 public:
  ScriptReader(const Archive& archive, const ReadOptions& options)
      : module_(jit::load(archive.path().string(), c10::Device(c10::kCPU))), options_(options) {
    if (!module_.find_method("forward")) fail("the module has no forward method");
    if (archive.has("traced_inputs.pkl")) read_traced_inputs(archive);
    for_each_argument([&](const Leaf& leaf) {
      leaves_.push_back(leaf);
      return Described();
    });
    std::vector<std::string> labels;
    std::vector<size_t> positions;
    for (const Leaf& leaf : leaves_) {
      positions.push_back(labels.size());
      labels.push_back(leaf.label);
    }
    hints_ = assign_hints(options.shapes, labels, positions);
    require_hints();
  }

  std::unique_ptr<Graph> read(const std::shared_ptr<OpTable>& ops) {
    std::string first_error;
    for (size_t attempt = 0; attempt < kExampleSizes.size(); ++attempt) {
      try {
        return record_model(ops, options_.keep, [&](Recorder& recorder, StoredTensors& stored) {
          record(recorder, stored, attempt);
        });
      } catch (const InputError& error) {
        if (attempt == 0) first_error = error.what() + advice();
        if (guesses_.empty()) break;
      }
    }
    fail("{}", first_error);
  }

 private:
  using MakeLeaf = std::function<Described(const Leaf&)>;

  void read_traced_inputs(const Archive& archive) {
    try {
      const IValue by_method =
          jit::readArchiveAndTensors("traced_inputs", "", "", std::nullopt, std::nullopt,
                                     c10::Device(c10::kCPU), archive.reader());
      traced_ = by_method.toGenericDict().at("forward").toListRef().vec();
    } catch (const std::exception&) {
      traced_.clear();  // They only improve the defaults and the messages.
    }
  }

  std::vector<Described> for_each_argument(const MakeLeaf& make) const {
    const std::vector<c10::Argument>& all =
        module_.get_method("forward").function().getSchema().arguments();
    std::vector<Described> arguments;
    for (size_t i = 1; i < all.size(); ++i) {
      const IValue traced = i <= traced_.size() ? traced_[i - 1] : IValue();
      Described argument =
          build({all[i].name(), all[i].type(), all[i].default_value(), traced}, make);
      if (argument.description.is_object())
        argument.description = named(all[i].name(), argument.description);
      arguments.push_back(std::move(argument));
    }
    return arguments;
  }

  // The keys of a list or a dict, from the trace or else from the hints.
  [[nodiscard]] std::vector<std::string> keys_of(const Leaf& whole) const {
    std::vector<std::string> keys;
    if (whole.traced.isGenericDict()) {
      for (const auto& entry : whole.traced.toGenericDict()) keys.push_back(c10::str(entry.key()));
      return keys;
    }
    for (const ShapeHint& hint : options_.shapes) {
      if (!hint.input.starts_with(whole.label + ".")) continue;
      const std::string rest = hint.input.substr(whole.label.size() + 1);
      const std::string key = rest.substr(0, rest.find('.'));
      if (std::ranges::count(keys, key) == 0) keys.push_back(key);
    }
    if (whole.type->kind() == TypeKind::DictType)
      return keys.empty() ? std::vector<std::string>{"KEY"} : keys;
    keys.resize(whole.type->kind() == TypeKind::TupleType ? whole.type->containedTypes().size()
                : whole.traced.isList()                   ? whole.traced.toListRef().size()
                                                          : std::max<size_t>(keys.size(), 1));
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = std::to_string(i);
    return keys;
  }

  static IValue item_of(const IValue& traced, size_t index, const std::string& key) {
    if (traced.isGenericDict()) return traced.toGenericDict().at(key);
    if (traced.isList()) return traced.toListRef().at(index);
    return traced.isTuple() ? traced.toTupleRef().elements().at(index) : IValue();
  }

  Described build(Leaf whole, const MakeLeaf& make) const {
    if (whole.type->kind() == TypeKind::OptionalType) {
      whole.type = whole.type->containedType(0);
      if (!whole.default_value) whole.default_value = IValue();
    }
    const TypeKind kind = whole.type->kind();
    const bool is_hinted = std::ranges::any_of(options_.shapes, [&](const ShapeHint& hint) {
      return hint.input.starts_with(whole.label + ".");
    });
    const bool is_dict =
        kind == TypeKind::DictType && whole.type->containedType(0)->kind() == TypeKind::StringType;
    if ((kind != TypeKind::TupleType && kind != TypeKind::ListType && !is_dict) ||
        (whole.default_value && !is_hinted))
      return make(whole);
    const std::vector<std::string> keys = keys_of(whole);
    std::vector<IValue> values;
    std::vector<Json> items;
    for (const std::string& key : keys) {
      const size_t i = values.size();
      const c10::TypePtr type = whole.type->containedType(kind == TypeKind::TupleType ? i
                                                          : is_dict                   ? 1
                                                                                      : 0);
      auto [value, description] =
          build({whole.label + "." + key, type, std::nullopt, item_of(whole.traced, i, key)}, make);
      values.push_back(std::move(value));
      items.push_back(std::move(description));
    }
    if (kind == TypeKind::TupleType)
      return {c10::ivalue::Tuple::createNamed(values, whole.type),
              describe_container("builtins:tuple", nullptr, items)};
    if (is_dict) {
      c10::impl::GenericDict dict(c10::StringType::get(), whole.type->containedType(1));
      for (size_t i = 0; i < keys.size(); ++i) dict.insert(keys[i], values[i]);
      return {dict, describe_container("builtins:dict", keys, items)};
    }
    c10::impl::GenericList list(whole.type->containedType(0));
    for (const IValue& value : values) list.push_back(value);
    return {list, describe_container("builtins:list", nullptr, items)};
  }

  void require_hints() const {
    std::string listing;
    std::string flags;
    for (size_t i = 0; i < leaves_.size(); ++i) {
      const Leaf& leaf = leaves_[i];
      const bool is_missing = hints_[i] == nullptr && !leaf.default_value;
      listing += fmt::format("\n  {}: {} ({}){}", i, leaf.label, leaf.type->str(),
                             is_missing           ? " has none"
                             : leaf.default_value ? " is optional"
                                                  : "");
      if (!is_missing) continue;
      const bool is_tensor = leaf.type->kind() == TypeKind::TensorType;
      flags += " --shape " + (leaf.traced.isTensor()
                                  ? to_string(hint_for(leaf.label, type_of(leaf.traced.toTensor())))
                                  : leaf.label + (is_tensor ? "=1x3x224x224:f32" : "=1"));
    }
    if (flags.empty()) return;
    fail(
        "TorchScript has no sizes, so each input needs a hint:{}\n  help: add{}\n"
        "  note: a name in the place of a number, as in Nx3, leaves that size symbolic",
        listing, flags);
  }

  [[nodiscard]] std::string advice() const {
    std::string text;
    if (!guesses_.empty()) {
      text += fmt::format(
          "\n  note: this is with the examples {}. Give others in that way, or fix a size that the "
          "model has fixed",
          fmt::join(guesses_, ", "));
    }
    for (size_t i = 0; i < leaves_.size(); ++i) {
      const bool is_guessed =
          hints_[i] != nullptr && !hints_[i]->dtype && !leaves_[i].traced.isTensor();
      if (is_guessed && leaves_[i].type->kind() == TypeKind::TensorType)
        return text +
               fmt::format("\n  note: '{}' is f32, unless its hint ends with a dtype such as :i64",
                           leaves_[i].label);
    }
    return text;
  }

  Sym size_for(const ShapeHint::Size& size, int64_t traced, bool is_batch, size_t attempt,
               Graph& graph) {
    if (size.name.empty()) return size.value.value();
    const auto name_of = [](const Sym& symbol) { return symbol.atom()->name; };
    if (const auto known = std::ranges::find(graph.symbols, size.name, name_of);
        known != graph.symbols.end())
      return *known;
    std::optional<int64_t> example;
    for (const ShapeHint& hint : options_.shapes) {
      for (const ShapeHint::Size& other : hint.sizes) {
        if (other.name == size.name && !example) example = other.value;
      }
    }
    if (example) {
      exemplified_.insert(size.name);
    } else {
      const int64_t usual = is_batch && attempt % 2 == 0 ? 4 : kExampleSizes.at(attempt);
      example = attempt == 0 && traced >= 2 ? traced : usual;
      guesses_.push_back(fmt::format("{}~{}", size.name, *example));
    }
    return graph.symbols.emplace_back(Sym::symbol(size.name, {.min = 1}, *example));
  }

  Described add_input(Recorder& recorder, const Leaf& leaf, const ShapeHint* hint, size_t attempt) {
    Graph& graph = recorder.graph();
    const TypeKind kind = leaf.type->kind();
    if (hint == nullptr)
      return {leaf.default_value.value(), describe_fixed(leaf.default_value.value())};
    const std::optional<TensorType> traced =
        leaf.traced.isTensor() ? std::optional(type_of(leaf.traced.toTensor())) : std::nullopt;
    Shape sizes;
    for (const ShapeHint::Size& size : hint->sizes) {
      const size_t dim = sizes.size();
      const int64_t example =
          traced && dim < traced->sizes.size() ? traced->sizes[dim].example() : 0;
      sizes.push_back(size_for(size, example, dim == 0, attempt, graph));
    }
    const std::string name = is_name(leaf.label) ? leaf.label : "input";
    const Json position = {{"tensor", graph.inputs().size()}};
    if (kind == TypeKind::TensorType) {
      const TensorType type =
          dense_type(hint->dtype.value_or(traced ? traced->dtype : DType::F32), sizes,
                     hint->order.value_or(row_major(static_cast<int>(sizes.size()))));
      check_type(type);
      return {stand_in(recorder, graph.add_input(name, type, {.label = leaf.label})), position};
    }
    const bool is_number =
        kind == TypeKind::IntType || kind == TypeKind::BoolType || kind == TypeKind::FloatType;
    if (!is_number || sizes.size() != 1 || (!sizes[0].is_constant() && kind != TypeKind::IntType))
      fail<UnsupportedError>("'{}' is a {}, which a hint cannot give in this way", leaf.label,
                             leaf.type->str());
    if (sizes[0].is_constant()) {
      const int64_t value = sizes[0].example();
      const IValue fixed = kind == TypeKind::IntType    ? IValue(value)
                           : kind == TypeKind::BoolType ? IValue(value != 0)
                                                        : IValue(static_cast<double>(value));
      return {fixed, describe_fixed(fixed)};
    }
    graph.add_input(name, {.dtype = DType::I64}, {.label = leaf.label, .integer = sizes[0]});
    return {stand_in(recorder, sizes[0]), position};
  }

  // `leaf` describes what is no container.
  static Json describe(const IValue& value, const std::function<Json(const IValue&)>& leaf) {
    std::vector<Json> items;
    Json keys = Json::array();
    if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) {
        keys.push_back(describe_fixed(entry.key())["constant"]);
        items.push_back(describe(entry.value(), leaf));
      }
      return describe_container("builtins:dict", keys, items);
    }
    if (!value.isList() && !value.isTuple()) return leaf(value);
    for (const IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
      items.push_back(describe(item, leaf));
    const auto fields = value.isTuple() ? value.toTupleRef().type()->schema() : nullptr;
    if (!fields)
      return describe_container(value.isList() ? "builtins:list" : "builtins:tuple", nullptr,
                                items);
    for (const c10::Argument& field : fields->arguments()) keys.push_back(field.name());
    return describe_container("collections:namedtuple", keys, items);
  }

  static Json describe_fixed(const IValue& whole) {
    return describe(whole, [](const IValue& value) {
      if (value.isString()) return describe_constant(value.toStringRef());
      if (const auto number = number_behind(value))
        return describe_constant(to_arg(*number).value());
      if (!value.isNone()) fail<UnsupportedError>("the model takes or gives a {}", value.tagKind());
      return describe_constant({});
    });
  }

  void record(Recorder& recorder, StoredTensors& stored, size_t attempt) {
    guesses_.clear();
    size_t next = 0;
    jit::Stack stack;
    std::vector<Json> arguments;
    for (auto& [value, description] : for_each_argument([&](const Leaf& leaf) {
           return add_input(recorder, leaf, hints_[next++], attempt);
         })) {
      stack.push_back(std::move(value));
      arguments.push_back(std::move(description));
    }
    ScriptInterpreter interpreter(module_, recorder, stored, exemplified_);
    const IValue result = interpreter.call_module(module_, stack);
    set_convention(recorder, arguments, describe(result, [&](const IValue& value) {
                     if (value.isTensor() && value.toTensor().defined())
                       return describe_output(
                           recorder, interpreter.interception().to_value(value.toTensor()));
                     const auto number = number_behind(value);
                     return number ? describe_output(recorder, *number)
                                   : describe_fixed(value.isTensor() ? IValue() : value);
                   }));
  }

  jit::Module module_;
  const ReadOptions& options_;
  std::vector<IValue> traced_;
  std::vector<Leaf> leaves_;
  std::vector<const ShapeHint*> hints_;
  std::set<std::string> exemplified_;
  std::vector<std::string> guesses_;
};

}  // namespace

std::unique_ptr<Graph> read_torchscript(const Archive& archive, const ReadOptions& options,
                                        const std::shared_ptr<OpTable>& ops) try {
  // Without gradients, libtorch's composite ops would take fused paths that hide their pieces.
  const c10::AutoGradMode with_gradients(true);
  return ScriptReader(archive, options).read(ops);
} catch (...) {
  rethrow_torch_error();
}

}  // namespace graphopt::readers

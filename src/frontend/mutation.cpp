#include "frontend/mutation.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "ir/writes.h"
#include "support/format.h"

namespace graphopt {
namespace {

// The op's node, with `own` as the types of the results that are not new values.
Node* add_writer(Builder& builder, const Op& op, std::vector<Arg> args, Types own,
                 const Origin& origin, Phase phase) {
  for (const Value* written : written_operands({builder.graph(), op, args}))
    own.emplace_back(written->type());
  Node* node = builder.graph().insert(builder.position(), op, std::move(args), own, phase);
  node->origin = origin;
  node->has_recorded_types = true;
  return node;
}

// `base` with the elements that `view` covers replaced by `value`.
Value* write_through(Builder& builder, Value* base, Value* view, Value* value, bool is_only_write) {
  const TensorType& place = view->type();
  if (is_only_write && place == base->type()) return value;
  if (place.numel() == 0) return base;
  // libtorch can run this form, for the dtypes that kernels cannot.
  if (const Node* slice = view->producer(); place.dtype >= DType::C32 && slice != nullptr &&
                                            slice->op().name() == "aten.slice.Tensor" &&
                                            slice->operands()[0] == view->base()) {
    std::vector<Arg> args = slice->args();
    args[0] = value;
    args.insert(args.begin(), base);
    return builder.call("aten.slice_scatter", std::move(args));
  }
  return builder.call("aten.as_strided_scatter",
                      {base, value, place.sizes, place.strides, place.offset});
}

// The arguments of auto_functionalized_v2, in which a written tensor is a recipe for a view of one
// of "_all_bases".
class ViewRecipes {
 public:
  ViewRecipes(Builder& builder, Keywords& keywords) : builder_(builder), keywords_(keywords) {
    const Arg bases = take("_all_bases");
    if (!bases.is<Arg::List>()) fail("\"_all_bases\" must be a list of tensors");
    for (const Arg& base : bases.as<Arg::List>())
      bases_.push_back(base.is_none() ? nullptr : base.as<Value*>());
  }

  Arg argument(const Parameter& parameter) {
    const std::string prefix = "_" + parameter.name;
    if (!take(prefix + "_dtype").is_none())
      fail<UnsupportedError>("a custom op with out= arguments is not supported");
    if (!parameter.is_list) return view(prefix);
    const Arg length = take(prefix + "_length");
    if (length.is_none()) return {};
    Arg::List views;
    for (int64_t i = 0;
         i < std::min(length.as<Sym>().example(), std::ssize(keywords_) + std::ssize(views)); ++i) {
      views.push_back(view(fmt::format("{}_{}", prefix, i)));
    }
    return views;
  }

  [[nodiscard]] const std::vector<Value*>& bases() const { return bases_; }
  // The base of each tensor that `argument` has given.
  [[nodiscard]] const std::vector<size_t>& owners() const { return owners_; }

 private:
  Arg take(const std::string& name) {
    const auto found = std::ranges::find(keywords_, name, &Keywords::value_type::first);
    if (found == keywords_.end()) return {};
    Arg arg = std::move(found->second);
    keywords_.erase(found);
    return arg;
  }

  Arg view(const std::string& prefix) {
    const Arg index = take(prefix + "_base_index");
    if (index.is_none()) return {};
    const auto owner = static_cast<size_t>(index.as<Sym>().example());
    if (owner >= bases_.size() || bases_[owner] == nullptr) fail("there is no base {}", index);
    Value* base = bases_[owners_.emplace_back(owner)];
    take(prefix + "_alias");
    if (const Arg offset = take(prefix + "_storage_offset"); !offset.is_none()) {
      return builder_.call("aten.as_strided",
                           {base, take(prefix + "_size"), take(prefix + "_stride"), offset});
    }
    if (const Arg dim = take(prefix + "_slice_dim"); !dim.is_none()) {
      return builder_.call("aten.slice.Tensor",
                           {base, dim, take(prefix + "_slice_start"), take(prefix + "_slice_end")});
    }
    return base;
  }

  Builder& builder_;
  Keywords& keywords_;
  std::vector<Value*> bases_;
  std::vector<size_t> owners_;
};

// "aten.add.Tensor" for "aten.add_.Tensor", if it is built in and takes the same arguments.
const Op* functional_twin(const OpTable& ops, const Op& op) {
  std::string family(op.family());
  if (!family.ends_with('_')) return nullptr;
  family.pop_back();
  if (family.starts_with("aten.__i")) family = "aten.__" + family.substr(8) + "_";
  if (family == "aten.normal") family += "_functional";
  const auto same = [](const Parameter& a, const Parameter& b) {
    return a.type == b.type && a.is_list == b.is_list;
  };
  for (const Op* twin : ops.overloads(family)) {
    if ((twin->lower || twin->decompose) && twin->schema.results.size() == 1 &&
        std::ranges::equal(twin->schema.parameters, op.schema.parameters, same))
      return twin;
  }
  return nullptr;
}

bool is_argument(const Node& node, size_t result) {
  const std::vector<Parameter>& declared = node.op().schema.results;
  return result < declared.size() && declared[result].is_written;
}

// Only lowering knows. This spares it the writes with nothing but arithmetic between them.
bool may_fail(const Node& node) {
  const Op* twin = functional_twin(node.call().graph().ops(), node.op());
  return !(twin != nullptr ? *twin : node.op()).traits.pointwise ||
         std::ranges::any_of(node.operands(), [](const Value* operand) {
           return is_integer(operand->type().dtype);
         });
}

// Lowering makes such an update where the input lies, unless the input has several mutations.
bool stays_in_place(const Value* value) {
  const Node* node = value->producer();
  if (node == nullptr) return false;
  const std::string& name = node->op().name();
  return writes_arguments(node->op()) || name.find("scatter") != std::string::npos ||
         name.starts_with("aten.index_");
}

class Functionalizer {
 public:
  Functionalizer(Graph& graph, const std::unordered_set<const Node*>& writers)
      : graph_(graph), writers_(writers) {}

  void run() {
    const std::vector<Node*> nodes = graph_.nodes();
    for (const Phase phase : {Phase::Forward, Phase::Backward}) {
      Node* end = nullptr;
      for (Node* node : nodes) {
        if (node->is_erased()) continue;
        if (node->phase == phase) {
          in_context([&] { return describe(*node); }, [&] { visit(*node); });
        } else if (end == nullptr && node->phase > phase) {
          end = node;
        }
      }
      finish(phase, end);
    }
  }

 private:
  struct Write {
    Value* value;
    int fallible_nodes;  // how many come before it
  };

  // What a base holds now, and those of its views that have been taken of that.
  using Version = std::map<const Value*, Value*>;

  // Views stay on the original base, and are taken again of its newest value where they are used.
  Value* current(Value* value, Node* user, Phase phase) {
    const auto version = versions_.find(value->base());
    if (version == versions_.end()) return value;
    Version& known = version->second;
    std::vector<const Node*> views;
    for (const Value* view = value; !known.contains(view); view = views.back()->operands()[0])
      views.push_back(view->producer());
    for (const Node* view : std::views::reverse(views)) {
      std::vector<Arg> args = view->args();
      args[0] = known.at(view->operands()[0]);
      Node* again = graph_.insert(user, view->op(), std::move(args), view->result_types(), phase);
      again->origin = view->origin;
      again->has_recorded_types = view->has_recorded_types;
      for (const Value* result : view->results()) known[result] = again->result(result->index());
    }
    return known.at(value);
  }

  void visit(Node& node) {
    if (node.is_view()) return;
    if (may_fail(node)) ++fallible_nodes_;
    const std::vector<Value*> written =
        writers_.contains(&node) ? written_operands(node.call()) : std::vector<Value*>();
    std::vector<Arg> args = node.args();
    for (Arg& arg : args)
      arg = arg.map_values([&](Value* value) { return current(value, &node, node.phase); });
    if (written.empty()) return graph_.set_args(node, std::move(args));

    Builder builder(node);
    const std::vector<Value*> results = replace_writer(builder, node, std::move(args), written);
    for (size_t i = 0; i < written.size(); ++i) {
      Value* base = written[i]->base();
      if (base->kind() == Value::Kind::Constant)
        fail("the constant '{}' is written to", base->name());
      const bool is_only_write = std::ranges::count(written, base, &Value::base) == 1;
      Value* value = write_through(builder, current(base, &node, node.phase), written[i],
                                   results[results.size() - written.size() + i], is_only_write);
      if (value->producer() != nullptr) value->set_name(base->name());
      versions_[base] = {{base, value}};
      if (base->kind() == Value::Kind::Input)
        written_inputs_[base->index()].push_back({value, fallible_nodes_});
    }
    graph_.erase(node);
  }

  std::vector<Value*> replace_writer(Builder& builder, Node& node, std::vector<Arg> args,
                                     const std::vector<Value*>& written) {
    std::vector<Value*> own;
    Types own_types;
    for (size_t i = 0; i < node.results().size(); ++i) {
      if (is_argument(node, i)) continue;
      own.push_back(node.result(i));
      own_types.push_back(node.result_types()[i]);
    }
    if (const Op* twin = own.empty() && written.size() == 1
                             ? functional_twin(graph_.ops(), node.op())
                             : nullptr) {
      Value* value = builder.add(*twin, std::move(args))->result();
      const TensorType& type = written[0]->type();
      if (!std::ranges::equal(value->type().sizes, type.sizes, {}, &Sym::example, &Sym::example))
        fail("its result {} does not fit {}", value->type(), type);
      const DType made = value->type().dtype;
      if ((is_float(made) && is_integer(type.dtype)) ||
          (made != DType::Bool && type.dtype == DType::Bool))
        fail("its result is {}, which PyTorch does not store in a tensor of {}", made, type.dtype);
      // Only a whole tensor's new value stands in for it, and so needs its strides.
      if (type != written[0]->base()->type()) {
        return {value->type().dtype == type.dtype
                    ? value
                    : builder.copy_as(value, contiguous_type(type.dtype, type.sizes))};
      }
      if (value->type() == type) return {value};
      value = builder.copy_as(value, type);
      value->producer()->has_recorded_types = value->type() != type;
      value->set_type(type);
      return {value};
    }
    const Node* writer =
        add_writer(builder, node.op(), std::move(args), own_types, node.origin, node.phase);
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i] != nullptr) graph_.replace_uses(own[i], writer->result(i));
    }
    return writer->results();
  }

  void finish(Phase phase, Node* end) {
    for (int index = 0; index < std::ssize(graph_.exits()); ++index) {
      const Exit exit = graph_.exits()[index];
      if (exit.phase != phase) continue;
      graph_.set_exit_value(index, current(exit.value, end, phase));
      if (exit.kind == Exit::Kind::Mutation) written_inputs_.erase(exit.input);
    }
    for (const auto& [input, writes] : std::exchange(written_inputs_, {})) {
      // A call that fails between two writes leaves the first one made.
      const bool is_in_place = std::ranges::all_of(writes, stays_in_place, &Write::value);
      for (size_t i = 0; !is_in_place && i + 1 < writes.size(); ++i) {
        if (writes[i].fallible_nodes < writes[i + 1].fallible_nodes)
          graph_.add_exit({Exit::Kind::Mutation, phase, writes[i].value, input});
      }
      graph_.add_exit(
          {Exit::Kind::Mutation, phase, current(graph_.inputs()[input].value, end, phase), input});
    }
  }

  Graph& graph_;
  const std::unordered_set<const Node*>& writers_;
  std::map<const Value*, Version> versions_;
  std::map<int, std::vector<Write>> written_inputs_;
  int fallible_nodes_ = 0;
};

}  // namespace

std::vector<Value*> add_auto_functionalized(Builder& builder, const Op& op, Keywords keywords,
                                            bool is_v2, const Types& recorded, const Origin& origin,
                                            Phase phase) {
  std::optional<ViewRecipes> recipes;
  if (is_v2) recipes.emplace(builder, keywords);
  for (const Parameter& parameter : op.schema.parameters) {
    if (!recipes || !parameter.is_written) continue;
    Arg arg = recipes->argument(parameter);
    keywords.emplace_back(parameter.name, std::move(arg));
  }
  std::vector<Arg> args = op.schema.bind({}, std::move(keywords));

  // The recorded results end with the new bases; without those, with the new written arguments.
  std::vector<Value*> bases;
  std::vector<size_t> owners;
  if (recipes) {
    bases = recipes->bases();
    owners = recipes->owners();
  }
  for (size_t i = 0; !recipes && i < args.size(); ++i) {
    if (!op.schema.parameters[i].is_written) continue;
    for (const Arg& element :
         args[i].is<Arg::List>() ? args[i].as<Arg::List>() : Arg::List{args[i]}) {
      if (!element.is_none()) owners.push_back(bases.size());
      bases.push_back(element.is_none() ? nullptr : element.as<Value*>());
    }
  }
  if (recorded.size() < bases.size())
    fail("it has {} results, but writes {} tensors", recorded.size(), bases.size());
  const size_t own = recorded.size() - bases.size();
  const size_t real = op.schema.results.empty() ? 0 : own;
  const Node* node = add_writer(
      builder, op, std::move(args),
      {recorded.begin(), recorded.begin() + static_cast<std::ptrdiff_t>(real)}, origin, phase);

  const std::vector<Value*> written = written_operands(node->call());
  for (size_t i = 0; i < written.size(); ++i) {
    Value*& base = bases[owners.at(i)];
    base = write_through(builder, base, written[i], node->result(real + i),
                         std::ranges::count(owners, owners[i]) == 1);
  }
  std::vector<Value*> results(node->results().begin(),
                              node->results().begin() + static_cast<std::ptrdiff_t>(real));
  results.resize(own);
  results.insert(results.end(), bases.begin(), bases.end());
  return results;
}

std::vector<Value*> results_of_writer(const Node& node) {
  const std::vector<Value*> written = written_operands(node.call());
  std::vector<Value*> results = node.results();
  auto next = written.begin();
  for (size_t i = 0; i < results.size() && next != written.end(); ++i) {
    if (!is_argument(node, i) || results[i] == nullptr) continue;
    if (results[i]->type() != (*next)->type())
      fail<UnsupportedError>("a tensor's sizes or strides are changed in place");
    results[i] = *next++;
  }
  return results;
}

void functionalize(Graph& graph, const std::unordered_set<const Node*>& writers) {
  if (!writers.empty()) Functionalizer(graph, writers).run();
}

}  // namespace graphopt

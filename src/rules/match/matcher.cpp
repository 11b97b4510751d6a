#include "rules/match/matcher.h"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "rules/language/calls.h"
#include "rules/match/pattern_forms.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Kind = Expr::Kind;

constexpr int kMostSteps = 1'000'000;
// How far a pattern's later outputs are looked for, from the tensors that they share.
constexpr size_t kMostCandidates = 1000;
// The nodes that a graph may have for each level of a pattern.
constexpr int kNodesPerLevel = 4;
// Ranks near misses: one more op that matches counts for more than any number of arguments.
constexpr int kProgressPerOp = 100;

std::string describe(const Value& value) {
  return value.producer() != nullptr ? describe(*value.producer())
                                     : fmt::format("'{}', which no op computes", value.name());
}

// These parameters say where a result is stored, and not what it is, so a pattern may omit them.
bool is_placement(const Parameter& parameter) {
  constexpr std::array kNames = {"layout", "device", "pin_memory", "memory_format", "non_blocking"};
  return std::ranges::count(kNames, parameter.name) > 0;
}

bool commutes(const Node& node) {
  const std::string_view name = node.op().family();
  if (name == "aten.add") return node.call().arg("alpha").is_number(1);
  return name == "aten.mul" || node.op().traits.commutative;
}

// How an argument of a node is compared.
Check check_for(const Node& node, size_t index) {
  const Parameter& parameter = node.op().schema.parameters[index];
  Check check{&node, parameter.name};
  if (parameter.default_value) check.fallback = *parameter.default_value;
  const TensorType* first = nullptr;
  node.args()[0].for_each_value(
      [&](const Value* value) { first = first != nullptr ? first : &value->type(); });
  if (first == nullptr || node.op().name_space() != "aten") return check;
  const Traits& traits = node.op().traits;
  const bool is_swapped_dim = traits.permutation && parameter.type == "int" && !parameter.is_list;
  if (parameter.name == "dim" || is_swapped_dim) {
    check.kind =
        parameter.is_list && !traits.ordered_dims ? Check::Kind::DimSet : Check::Kind::Dims;
    check.extent = std::max(first->rank() + static_cast<int>(traits.inserts_dim), 1);
  } else if (!is_float(first->dtype) && node.args()[index].is_number() &&
             parameter.type != "float") {
    check.kind = Check::Kind::Number;
  }
  return check;
}

}  // namespace

Matcher::Matcher(const Rule& rule, Objection objection, bool explains)
    : rule_(rule), objection_(std::move(objection)), explains_(explains), reader_(!rule.backward) {
  site_ = {.rule = &rule, .bindings = Bindings(rule.variables.size())};
}

std::optional<Site> Matcher::match(Value* root) {
  miss_ = {};
  steps_left_ = kMostSteps;
  site_.outputs = {root};
  if (!attempt([&] { return value(*rule_.patterns[0], root, [&] { return outputs_from(1); }); }))
    return std::nullopt;
  return std::exchange(found_, std::nullopt);
}

bool Matcher::attempt(Then search) {
  if (--steps_left_ < 0) {
    fail<UnsupportedError>(
        "{}: rule '{}' has too many ways to match\n  help: use fewer either() and optional "
        "operands",
        rule_.location, rule_.name);
  }
  const size_t nodes = site_.nodes.size();
  const size_t twins = site_.twins.size();
  const auto checks = std::ssize(checks_);
  const int progress = progress_;
  const bool is_found = search();
  site_.nodes.resize(nodes);
  site_.twins.resize(twins);
  checks_.erase(checks_.begin() + checks, checks_.end());
  progress_ = progress;
  return is_found;
}

bool Matcher::bind(int slot, Arg arg, Then then) {
  site_.bindings[slot] = std::move(arg);
  const bool is_found = then();
  site_.bindings[slot].reset();
  return is_found;
}

template <class Reason>
bool Matcher::refuse(const Reason& reason) {
  if (explains_ && progress_ > miss_.progress) miss_ = {progress_, reason()};
  return false;
}

bool Matcher::refuse_op(const Expr& pattern, const Value& value) {
  return refuse([&] {
    const std::string op =
        pattern.written_in.empty()
            ? pattern.name
            : fmt::format("{}, which needs {}", pattern.written_in, pattern.name);
    return fmt::format("the pattern has {} ({}), but the graph has {}", op,
                       without_folders(pattern.location), describe(value));
  });
}

bool Matcher::outputs_from(size_t index) {
  if (index == rule_.patterns.size()) return finish();
  const Expr& pattern = *rule_.patterns[index];
  for (Value* candidate : candidates(pattern)) {
    if (candidate->producer() == nullptr || std::ranges::count(site_.outputs, candidate) > 0)
      continue;
    site_.outputs.push_back(candidate);
    const bool is_found =
        attempt([&] { return value(pattern, candidate, [&] { return outputs_from(index + 1); }); });
    site_.outputs.pop_back();
    if (is_found) return true;
  }
  return refuse([&] {
    return fmt::format("nothing nearby matches output {} ({})", index + 1,
                       without_folders(pattern.location));
  });
}

// The values near those that the pattern shares with what has matched, the nearest first.
std::vector<Value*> Matcher::candidates(const Expr& pattern) const {
  std::vector<Value*> near;
  const auto is_bound = [&](const Expr& expr) {
    return expr.kind == Kind::Variable && site_.bindings[expr.slot] &&
           site_.bindings[expr.slot]->is<Value*>();
  };
  const Expr* only = &pattern;
  while (only->kind == Kind::Either && only->choices().size() == 1) only = only->choices()[0].get();
  if (is_bound(*only)) return {site_.bindings[only->slot]->as<Value*>()};
  std::unordered_set<const Value*> seen;
  const auto add = [&](Value* value) {
    if (value != nullptr && seen.insert(value).second) near.push_back(value);
  };
  pattern.visit([&](const Expr& expr) {
    std::vector<Node*> skipped;
    if (is_bound(expr)) add(reader_.origin(site_.bindings[expr.slot]->as<Value*>(), skipped));
  });
  if (near.empty())
    fail("{}: each output must share a tensor with the ones before it", pattern.location);
  const Phase phase = site_.outputs[0]->phase();
  size_t next = 0;
  for (int level = 0; level < kNodesPerLevel * pattern.depth && next < near.size(); ++level) {
    for (const size_t end = near.size(); next < end && near.size() < kMostCandidates; ++next) {
      for (const Node* user : near[next]->users()) {
        if (user->phase == phase) std::ranges::for_each(user->results(), add);
      }
    }
  }
  std::erase_if(near,
                [&](const Value* value) { return value->phase() != phase || !value->is_used(); });
  return near;
}

bool Matcher::finish() {
  Site site = site_;
  std::optional<Miss> miss = complete(site, checks_, explains_);
  if (!miss) {
    std::unordered_set<const Node*> seen;
    std::erase_if(site.nodes, [&](const Node* node) { return !seen.insert(node).second; });
    const auto is_computed = [&](const Value* output) { return seen.contains(output->producer()); };
    std::string objection =
        std::ranges::all_of(site.outputs, is_computed) ? objection_(site) : "the match holds no op";
    if (objection.empty()) {
      found_ = std::move(site);
      return true;
    }
    ++objection_count_;
    miss = {kProgressPerOp - 1, std::move(objection)};
  }
  if (miss->while_true) size_conditions_.push_back(*miss->while_true);
  progress_ += kProgressPerOp + miss->progress;
  return refuse([&] { return miss->reason; });
}

bool Matcher::value(const Expr& pattern, Value* value, Then then) {
  if (pattern.kind == Kind::Variable) return variable(pattern, value, then);
  if (pattern.kind == Kind::Either) return either(pattern, value, then);
  if (!pattern.is_tensor || pattern.kind == Kind::List || pattern.kind == Kind::Star) {
    return refuse([&] {
      return fmt::format("the graph has {} where the pattern has no tensor ({})", describe(*value),
                         without_folders(pattern.location));
    });
  }
  if (pattern.kind == Kind::Call) {
    // These also match where the graph does nothing, so their operands see the value as it is.
    const Form form = form_of(pattern);
    if (form == Form::Cast) return cast(pattern, value, then);
    // `origin` would skip a bound value that lies between two reshapes which undo each other.
    if (const Expr* subject = pattern.calls("aten.reshape") ? &subject_of(pattern) : nullptr;
        subject != nullptr && subject->kind == Kind::Variable && site_.bindings[subject->slot] &&
        attempt([&] { return reshape(pattern, value, then); }))
      return true;
    if (pattern.name == "aten.with_last_size" && value->type().rank() > 0) {
      return attempt([&] {
        checks_.push_back({value->producer(), "the last size", pattern.operands[1].get(),
                           Shape{value->type().sizes.back()}});
        return this->value(subject_of(pattern), value, then);
      });
    }
    if (form == Form::Identity ||
        (pattern.name == "aten.detach" && reader_.sees_through_detach())) {
      return this->value(subject_of(pattern), value, then);
    }
  }
  return attempt([&] { return computed(pattern, reader_.origin(value, site_.nodes), then); });
}

bool Matcher::values(std::span<const Pair> pairs, Then then) {
  if (pairs.empty()) return then();
  return value(*pairs[0].pattern, pairs[0].value, [&] { return values(pairs.subspan(1), then); });
}

bool Matcher::either(const Expr& pattern, Value* value, Then then) {
  if (pattern.name == Expr::kIf)
    fail("{}: in a pattern, write either() for a choice", pattern.location);
  if (pattern.name == Expr::kUnless &&
      attempt([&] { return this->value(*pattern.operands[1], value, [] { return true; }); })) {
    return refuse([&] {
      return fmt::format("{} is what unless() rules out ({})", describe(*value),
                         without_folders(pattern.location));
    });
  }
  const auto with_clauses = [&] {
    for (const ExprRef& clause : std::span(pattern.operands).subspan(1))
      checks_.push_back(
          {.node = value->producer(), .pattern = clause.get(), .kind = Check::Kind::Clause});
    return then();
  };
  const auto guarded = [&] { return attempt(with_clauses); };
  const Then rest = pattern.name == Expr::kGuarded ? Then(guarded) : then;
  return std::ranges::any_of(pattern.choices(), [&](const ExprRef& choice) {
    return attempt([&] { return this->value(*choice, value, rest); });
  });
}

bool Matcher::variable(const Expr& pattern, Value* value, Then then) {
  const std::optional<Arg>& bound = site_.bindings[pattern.slot];
  const bool is_part = !pattern.operands.empty();
  if (!bound) {
    const Variable::Kind kind = rule_.variables[pattern.slot].kind;
    if (kind != Variable::Kind::Tensor && kind != Variable::Kind::Any) {
      return refuse([&] {
        return fmt::format("'{}' is not a tensor, but the graph has {}", pattern.name,
                           describe(*value));
      });
    }
    const auto named = [&] { return bind(pattern.slot, value, then); };
    return is_part ? this->value(*pattern.operands[0], value, named) : named();
  }
  if (*bound == Arg(value)) return then();
  std::vector<Node*> steps;
  if (!bound->is<Value*>() || !reader_.are_equivalent(bound->as<Value*>(), value, steps)) {
    return refuse([&] {
      return fmt::format("'{}' is {} in one place, but {} in another", pattern.name, *bound,
                         Arg(value));
    });
  }
  return attempt([&] {
    if (is_part) return this->value(*pattern.operands[0], value, then);
    site_.twins.emplace_back(pattern.slot, value);
    return then();
  });
}

bool Matcher::computed(const Expr& pattern, Value* value, Then then) {
  if (pattern.kind == Kind::Item) {
    const Expr* call = pattern.operands[0].get();
    while (call->kind == Kind::Variable && !call->operands.empty()) call = call->operands[0].get();
    const auto index = literal_index(pattern);
    if (call->kind != Kind::Call || !index || *index < 0) {
      fail("{}: in a pattern, an index is a number that picks one of an op's results",
           pattern.location);
    }
    return form_of(*call) == Form::Piece ? piece(*call, *index, value, then)
                                         : op(*call, value, *index, then);
  }
  switch (form_of(pattern)) {
    case Form::SumOrProduct:
      return sum_or_product(pattern, value, then);
    case Form::Matmul: {
      const auto found = reader_.product(value);
      if (!found || found->addend != nullptr) return refuse_op(pattern, *value);
      return product(pattern, *found, value->type().rank(), then);
    }
    case Form::Reshape:
      return pattern.name == "aten.flatten" ? flatten(pattern, value, then)
                                            : reshape(pattern, value, then);
    case Form::Permutation:
      return permutation(pattern, value, then);
    case Form::Piece:
      return piece(pattern, 0, value, then);
    default:
      return op(pattern, value, 0, then);
  }
}

bool Matcher::op(const Expr& call, Value* value, int64_t result, Then then) {
  Node* node = value->producer();
  if (node == nullptr || value->index() != result) return refuse_op(call, *value);
  const std::string_view name = node->op().family();
  if (call.name == "aten.sub" && name == "aten.rsub" && call.operands.size() == 2)
    return arguments(call, *node, true, then);
  if (call.name == "aten.div" && name == "aten.mul" && call.operands.size() == 2 &&
      node->args()[1].is_number()) {
    // This is how PyTorch divides a number by a tensor.
    Node* inverse = source_of(*node)->producer();
    if (inverse == nullptr || inverse->op().family() != "aten.reciprocal")
      return refuse_op(call, *value);
    site_.nodes.insert(site_.nodes.end(), {node, inverse});
    std::vector<Pair> pairs = {{call.operands[1].get(), source_of(*inverse)}};
    return argument(call.operands[0].get(), node->args()[1], {node, "other"}, pairs) &&
           values(pairs, then);
  }
  const bool is_other_overload = !call.overload.empty() && node->op().name_space() != "aten" &&
                                 node->op().overload() != call.overload;
  if (name != call.name || is_other_overload || !fits(call, node->op().schema))
    return refuse_op(call, *value);
  return arguments(call, *node, false, then) ||
         (commutes(*node) && arguments(call, *node, true, then));
}

bool Matcher::arguments(const Expr& call, Node& node, bool swaps, Then then) {
  return attempt([&] {
    site_.nodes.push_back(&node);
    progress_ += kProgressPerOp;
    std::vector<Pair> pairs;
    const std::vector<Parameter>& parameters = node.op().schema.parameters;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Expr* pattern = call.argument(i, parameters[i].name);
      const size_t at = swaps && i < 2 ? 1 - i : i;
      const Arg& found = node.args()[at];
      if (pattern == nullptr &&
          (is_placement(parameters[i]) || found == parameters[i].default_value))
        continue;
      Check check = check_for(node, at);
      if (call.name == "aten.expand" && i == 1) {
        check.kind = Check::Kind::Sizes;
        if (!argument(pattern, node.result()->type().sizes, std::move(check), pairs)) return false;
      } else if (!argument(pattern, found, std::move(check), pairs)) {
        return false;
      }
    }
    const auto fits = [&](const Pair& pair) {
      return fits_as_bias(call, *pair.pattern, *pair.value);
    };
    return std::ranges::all_of(pairs, fits) && values(pairs, then);
  });
}

// Sorts an argument into tensors to match now, and checks for later.
bool Matcher::argument(const Expr* pattern, const Arg& found, Check check,
                       std::vector<Pair>& pairs) {
  if (pattern != nullptr && found.is<Value*>()) {
    pairs.push_back({pattern, found.as<Value*>()});
    return true;
  }
  if (pattern != nullptr && pattern->is_tensor && pattern->kind == Kind::List &&
      found.is<Arg::List>() && found.as<Arg::List>().size() == pattern->operands.size()) {
    for (size_t i = 0; i < pattern->operands.size(); ++i) {
      if (!argument(pattern->operands[i].get(), found.as<Arg::List>()[i], check, pairs))
        return false;
    }
    return true;
  }
  if (pattern != nullptr && pattern->is_tensor &&
      !(found.is_none() && may_be_absent(*pattern, rule_))) {
    return refuse([&] {
      return fmt::format("{} of {} is {}, but the pattern has a tensor ({})", check.parameter,
                         describe(*check.node), found, without_folders(pattern->location));
    });
  }
  check.pattern = pattern;
  check.found = found;
  checks_.push_back(std::move(check));
  return true;
}

bool Matcher::sum_or_product(const Expr& call, Value* value, Then then) {
  if (op(call, value, 0, then)) return true;
  const auto fused = call.name == "aten.add" ? reader_.product(value) : std::nullopt;
  for (const size_t i : {0, 1}) {
    const Expr& first = *call.operands[i];
    const Expr& second = *call.operands[1 - i];
    const auto with_addend = [&] {
      return product(first, *fused, value->type().rank(), [&] {
        return fits_as_bias(call, second, *fused->addend) &&
               this->value(second, fused->addend, then);
      });
    };
    if (fused && fused->addend != nullptr && attempt(with_addend)) return true;
  }
  return std::ranges::any_of(std::array{0, 1}, [&](size_t i) {
    return absent(*call.operands[1 - i],
                  [&] { return this->value(*call.operands[i], value, then); });
  });
}

// A residual is added to a linear layer's product just as its bias is, but has more dims.
bool Matcher::fits_as_bias(const Expr& call, const Expr& operand, const Value& value) {
  if (!call.adds_bias || &operand != call.operands[1].get() || value.type().rank() <= 1)
    return true;
  return refuse([&] {
    return fmt::format("{} is {}, but a bias is a vector ({})", value.name(), value.type(),
                       without_folders(call.location));
  });
}

bool Matcher::absent(const Expr& pattern, Then then) {
  if (!may_be_absent(pattern, rule_)) return false;
  if (pattern.kind == Kind::Literal) return then();
  const std::optional<Arg>& bound = site_.bindings[pattern.slot];
  return bound ? bound->is_none() && then() : bind(pattern.slot, {}, then);
}

// A product that is fused with its addend is no value, so a name for it stays unbound.
bool Matcher::product(const Expr& pattern, const Product& found, int rank, Then then) {
  if (pattern.kind == Kind::Variable || pattern.is_either("either") ||
      pattern.is_either(Expr::kSpellings)) {
    return std::ranges::any_of(pattern.choices(), [&](const ExprRef& inner) {
      return attempt([&] { return product(*inner, found, rank, then); });
    });
  }
  if (pattern.kind != Kind::Call) return false;
  if (form_of(pattern) == Form::SumOrProduct) {
    return absent(*pattern.operands[1],
                  [&] { return product(*pattern.operands[0], found, rank, then); });
  }
  const auto has_rank = [&](int wanted) {
    return rank == wanted && found.left->type().rank() == wanted &&
           found.right->type().rank() == wanted;
  };
  if (form_of(pattern) != Form::Matmul || (pattern.name == "aten.mm" && !has_rank(2)) ||
      (pattern.name == "aten.bmm" && !has_rank(3))) {
    return refuse_op(pattern, *found.product->result());
  }
  site_.nodes.insert(site_.nodes.end(), found.nodes.begin(), found.nodes.end());
  progress_ += kProgressPerOp;
  const Expr* right = pattern.argument(1, pattern.name == "aten.matmul" ? "other" : "mat2");
  return values(std::array<Pair, 2>{{{&subject_of(pattern), found.left}, {right, found.right}}},
                then);
}

bool Matcher::reshape(const Expr& call, Value* value, Then then) {
  if (value->producer() == nullptr) return refuse_op(call, *value);
  const Expr* inner = &subject_of(call);
  while (inner->calls("aten.reshape")) inner = &subject_of(*inner);
  checks_.push_back({value->producer(), "the shape", call.argument(1, "size"), value->type().sizes,
                     Check::Kind::Sizes});
  if (const Node& node = *value->producer(); node.op().traits.reshape && node.call().has("size"))
    checks_.back().as_written = node.call().arg("size").as<Arg::List>();
  const Chain chain = reader_.reshapes(value);
  for (size_t end = chain.size(); end-- > 0;) {
    const auto from_there = [&] {
      add_steps(chain, end, site_.nodes);
      return this->value(*inner, chain[end], then);
    };
    if (attempt(from_there)) return true;
  }
  return false;
}

bool Matcher::flatten(const Expr& call, Value* value, Then then) {
  const auto dim = [&](size_t position, std::string_view name, int64_t otherwise) {
    const Expr* given = call.argument(position, name);
    if (given != nullptr && !given->literal.is<Sym>())
      fail("{}: in a pattern, the dims of flatten are numbers", call.location);
    return given != nullptr ? given->literal.as<Sym>().constant_term() : otherwise;
  };
  const Chain chain = reader_.reshapes(value);
  for (size_t end = chain.size(); end-- > 0;) {
    const auto from_there = [&] {
      add_steps(chain, end, site_.nodes);
      return this->value(subject_of(call), chain[end], then);
    };
    const Shape& sizes = chain[end]->type().sizes;
    if (flattened(sizes, dim(1, "start_dim", 0), dim(2, "end_dim", -1)) == value->type().sizes &&
        attempt(from_there))
      return true;
  }
  return refuse_op(call, *value);
}

bool Matcher::permutation(const Expr& call, Value* value, Then then) {
  const Expr* inner = &call;
  const std::optional<DimOrder> wanted = compose_permutations(inner, value->type().rank());
  std::vector<DimOrder> orders;
  const Chain chain = reader_.permutations(value, orders);
  const size_t end = std::ranges::find(orders, wanted) - orders.begin();
  if (end < chain.size()) {
    add_steps(chain, end, site_.nodes);
    progress_ += kProgressPerOp;
    return this->value(*inner, chain[end], then);
  }
  if (!wanted || chain.size() == 1) return refuse_op(call, *value);
  return refuse([&] {
    return fmt::format("{} puts the dims in the order {}, but the pattern has {} ({})",
                       describe(*value), orders.back(), *wanted, without_folders(call.location));
  });
}

// As in model code, `x.to(dtype)` also matches an `x` that has the dtype already.
bool Matcher::cast(const Expr& call, Value* value, Then then) {
  const auto converted = [&] {
    Node* node = reader_.origin(value, site_.nodes)->producer();
    if (node == nullptr || !node->op().traits.copy ||
        source_of(*node)->type().device != value->type().device) {
      return false;
    }
    // In a standard pattern, `to(_)` is a change of precision, and not a quantization.
    const auto is_wide = [](const Value* x) {
      return is_float(x->type().dtype) && !is_float8(x->type().dtype);
    };
    if (call.is_in_prelude && call.argument(1, "dtype")->name == "_" &&
        !(is_wide(value) && is_wide(source_of(*node))))
      return false;
    site_.nodes.push_back(node);
    return this->value(subject_of(call), source_of(*node), then);
  };
  return attempt([&] {
    checks_.push_back(
        {value->producer(), "the dtype", call.argument(1, "dtype"), value->type().dtype});
    const int64_t objections = objection_count_;
    if (attempt(converted)) return true;
    // A site that is refused for its cast to an integer must not hit as one without that cast.
    return (is_float(value->type().dtype) || objection_count_ == objections) &&
           this->value(subject_of(call), value, then);
  });
}

bool Matcher::piece(const Expr& call, int64_t index, Value* value, Then then) {
  const std::optional<Piece> found = read_piece(*value);
  if (!found) return refuse_op(call, *value);
  Node* node = value->producer();
  const Sym& size = found->source->type().sizes[found->dim];
  const bool slices = call.name == "aten.slice";
  const auto expect = [&](std::string_view name, const Expr* pattern, Arg has, Check::Kind kind,
                          Sym extent, Arg fallback) {
    checks_.push_back(
        {node, name, pattern, std::move(has), kind, std::move(extent), std::move(fallback), index});
  };
  expect("dim", call.argument(slices ? 1 : 2, "dim"), found->dim, Check::Kind::Dims,
         value->type().rank(), 0);
  expect("step", slices ? call.argument(4, "step") : nullptr, found->step, Check::Kind::Exact, 0,
         1);
  if (slices) {
    expect("start", call.argument(2, "start"), found->start, Check::Kind::Start, size, {});
    expect("end", call.argument(3, "end"), found->end, Check::Kind::End, size, {});
  } else {
    const bool chunks = call.name == "aten.chunk";
    expect("the range", call.argument(1, chunks ? "chunks" : "split_size"),
           Shape{found->start, found->end}, chunks ? Check::Kind::Chunks : Check::Kind::Split, size,
           {});
  }
  site_.nodes.push_back(node);
  progress_ += kProgressPerOp;
  return this->value(subject_of(call), found->source, then);
}

}  // namespace graphopt::rules

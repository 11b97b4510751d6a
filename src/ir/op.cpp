#include "graphopt/op.h"

#include <algorithm>

#include "graphopt/graph.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt {
namespace {

int64_t constant_integer(const Arg& arg, std::string_view name) {
  const Sym& value = arg.as<Sym>();
  if (!value.is_constant()) fail<UnsupportedError>("'{}' must be constant, but is {}", name, value);
  return value.constant_term();
}

// A 0-dim tensor accepts dims 0 and -1.
int wrap_dim(int64_t dim, int rank) {
  const int limit = std::max(rank, 1);
  if (dim < -limit || dim >= limit) fail("dim {} is out of range for {} dims", dim, rank);
  return static_cast<int>(dim < 0 ? dim + limit : dim);
}

std::string with_dots(std::string_view name) {
  std::string dotted(name);
  if (const size_t at = dotted.find("::"); at != std::string::npos) dotted.replace(at, 2, ".");
  return dotted;
}

std::string_view without_overload(std::string_view name) { return name.substr(0, name.rfind('.')); }

}  // namespace

const Arg& Call::arg(std::string_view name) const {
  static const Arg none;
  const auto index = op_->schema.find(name);
  return index ? args_[*index] : none;
}

const TensorType& Call::type(std::string_view name) const { return value(name)->type(); }

bool Call::flag(std::string_view name) const { return has(name) && arg(name).as<bool>(); }

Shape Call::syms(std::string_view name) const {
  Shape values;
  for (const Arg& element : arg(name).as<Arg::List>()) values.push_back(element.as<Sym>());
  return values;
}

int64_t Call::integer(std::string_view name) const { return constant_integer(arg(name), name); }

std::vector<int64_t> Call::integers(std::string_view name) const {
  std::vector<int64_t> values;
  for (const Arg& element : arg(name).as<Arg::List>()) {
    values.push_back(constant_integer(element, name));
  }
  return values;
}

int Call::dim(std::string_view name, int rank) const { return wrap_dim(integer(name), rank); }

std::vector<int> Call::dims(std::string_view name, int rank) const {
  if (arg(name).is<Sym>()) return {dim(name, rank)};
  std::vector<int> dims;
  for (const int64_t given : integers(name)) {
    const int dim = wrap_dim(given, rank);
    if (std::ranges::find(dims, dim) != dims.end()) fail("dim {} is listed twice", dim);
    dims.push_back(dim);
  }
  return dims;
}

void Call::require(const Condition& condition, std::string_view what) const {
  if (!always(condition))
    graph_->require(condition, fmt::format("{} needs {}", short_op_name(*op_), what));
}

std::string_view Op::family() const { return without_overload(name()); }

std::string_view Op::name_space() const { return family().substr(0, family().find('.')); }

std::string_view Op::base_name() const { return family().substr(family().find('.') + 1); }

std::string_view Op::overload() const {
  return std::string_view(name()).substr(name().rfind('.') + 1);
}

void Op::set_tags(TorchTags known) {
  traits.random = known.contains("nondeterministic_seeded");
  // Only PyTorch's own ops can be trusted to declare every source of state.
  traits.stateful = !is_torch_builtin() || writes_arguments(*this);
  tags = std::move(known);
}

std::string canonical_op_name(std::string_view name) {
  std::string dotted = with_dots(name);
  return std::ranges::count(dotted, '.') == 1 ? dotted + ".default" : dotted;
}

std::string op_family(std::string_view name) {
  return std::string(without_overload(canonical_op_name(name)));
}

std::string short_op_name(const Op& op) {
  return op.overload() == "default" ? std::string(op.family()) : op.name();
}

const Op& OpTable::add(Op op) {
  const std::string name = op.name();
  return ops_[name] = std::move(op);
}

const Op& OpTable::declare(Schema schema, std::optional<TorchTags> tags) {
  if (const Op* known = find(schema.name)) return *known;
  std::optional<Op> op = resolver_ ? resolver_(schema.name, schema) : std::nullopt;
  if (!op) op = Op{.schema = std::move(schema)};
  if (tags) op->set_tags(*std::move(tags));
  return add(*std::move(op));
}

const Op* OpTable::find(std::string_view name) const {
  auto found = ops_.find(name);
  if (found == ops_.end()) found = ops_.find(canonical_op_name(name));
  if (found != ops_.end()) return &found->second;
  return parent_ != nullptr ? parent_->find(name) : nullptr;
}

const Op& OpTable::get(std::string_view name) {
  if (const Op* known = find(name)) return *known;
  if (auto op = resolver_ ? resolver_(canonical_op_name(name), std::nullopt) : std::nullopt) {
    return add(*std::move(op));
  }
  fail(
      "unknown op '{}'\n  help: a custom op needs its schema, in the graph file's \"schemas\" or "
      "declared in a rule file",
      name);
}

std::vector<const Op*> OpTable::overloads(std::string_view name) const {
  std::vector<const Op*> found =
      parent_ != nullptr ? parent_->overloads(name) : std::vector<const Op*>();
  const std::string dotted = with_dots(name);
  for (auto it = ops_.lower_bound(dotted); it != ops_.end() && it->first.starts_with(dotted);
       ++it) {
    if (it->first.size() == dotted.size() || it->first[dotted.size()] == '.') {
      found.push_back(&it->second);
    }
  }
  return found;
}

}  // namespace graphopt

#include "driver/host.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "autodiff/backward.h"
#include "format/json_text.h"
#include "graphopt/json.h"
#include "ir/inlining.h"
#include "ir/value_names.h"
#include "support/descriptor.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Applies what a pass answers. It names values as the graph's JSON does.
class Edit {
 public:
  explicit Edit(Graph& graph) : graph_(graph) {
    const std::vector<std::string> names = unique_value_names(graph);
    const auto add = [&](Value* value) {
      if (value != nullptr) values_[names[value->id()]] = value;
    };
    std::ranges::for_each(graph.inputs(), add, &Input::value);
    std::ranges::for_each(graph.tangents(), add, &Tangent::value);
    std::ranges::for_each(graph.constants(), add, &Constant::value);
    nodes_ = graph.nodes();
    std::ranges::stable_sort(nodes_, {}, &Node::phase);
    for (const Node* node : nodes_) std::ranges::for_each(node->results(), add);
    for (const Sym& symbol : graph.symbols) symbols_.emplace(symbol.atom()->name, symbol);
  }

  void run(const Json& answer) {
    for (const auto& [name, schema] : answer.at("schemas").items())
      graph_.ops().declare(Schema::parse(schema.get<std::string>()));
    for (const Json& entry : answer.at("added")) add(entry);
    for (const Json& entry : answer.at("rewired")) rewire(entry);
    std::vector<int> exits(graph_.exits().size());
    std::iota(exits.begin(), exits.end(), 0);
    // The order of the file: outputs, forward's writes, gradients, and backward's writes.
    std::ranges::stable_sort(exits, {}, [&](int exit) {
      return std::pair(graph_.exits()[exit].phase, graph_.exits()[exit].kind);
    });
    for (size_t i = 0; const Json& name : answer.at("exits")) {
      if (!name.is_null()) graph_.set_exit_value(exits.at(i), value(name));
      ++i;
    }
  }

 private:
  [[nodiscard]] Value* value(const Json& name) const { return values_.at(name.get<std::string>()); }

  void add(const Json& entry) {
    const auto arg = [&](const Json& json) {
      return read_arg(json, symbols_, [&](const std::string& name) { return value(name); });
    };
    std::vector<Arg> args;
    std::ranges::transform(entry.at("args"), std::back_inserter(args), arg);
    Keywords keywords;
    for (const auto& [name, json] : entry.at("kwargs").items())
      keywords.emplace_back(name, arg(json));
    Types types;
    for (const Json& result : entry.at("results")) {
      types.push_back(result.is_null() ? std::nullopt
                                       : std::optional(read_type(result.at("type"), symbols_)));
    }
    Origin origin;
    if (const Json* beside = optional_member(entry, "beside")) {
      const Origin& other = nodes_.at(beside->get<size_t>())->origin;
      origin = {.module = other.module, .source = other.source, .checkpoint = other.checkpoint};
    }
    Builder builder(graph_, nullptr,
                    entry.at("phase") == "forward" ? Phase::Forward : Phase::Backward, origin);
    const Op& op = graph_.ops().get(entry.at("op").get<std::string>());
    const std::vector<Value*> results =
        in_context([&] { return "its new " + short_op_name(op); },
                   [&] { return add_traced(builder, op, op.schema.bind(args, keywords), types); });
    for (size_t i = 0; i < types.size(); ++i) {
      if (types[i]) values_[entry["results"][i].at("name").get<std::string>()] = results.at(i);
    }
  }

  void rewire(const Json& entry) {
    Node& node = *nodes_.at(entry.at("node").get<size_t>());
    size_t next = 0;
    std::vector<Arg> args = node.args();
    for (Arg& arg : args) {
      arg = arg.map_values([&](Value* old) {
        const Json& name = entry.at("operands").at(next++);
        return name.is_null() ? old : value(name);
      });
    }
    graph_.set_args(node, std::move(args));
  }

  Graph& graph_;
  std::vector<Node*> nodes_;  // as the file lists them
  std::map<std::string, Value*> values_;
  SymbolScope symbols_;
};

// The node alone, with its operands as inputs.
std::string call_as_json(const Node& node) {
  const Graph& outer = node.call().graph();
  Graph graph(outer.shared_ops());
  graph.symbols = outer.symbols;
  std::vector<Arg> args;
  for (const Arg& arg : node.args())
    args.push_back(arg.map_values([&](const Value* x) { return graph.add_input("x", x->type()); }));
  const Node* call =
      graph.insert(nullptr, node.op(), std::move(args), node.result_types(), Phase::Forward);
  for (Value* result : call->results()) {
    if (result != nullptr) result->set_name("y");
  }
  return to_json(graph);
}

}  // namespace

Host::Host(int socket) : stream_(fdopen(socket, "r"), std::fclose) {
  if (!stream_) fail("{} is not an open file", socket);
  fcntl(socket, F_SETFD, FD_CLOEXEC);
}

Json Host::ask(const Json& question) {
  was_asked_ = true;
  const std::string text = question.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
  char* line = nullptr;
  size_t room = 0;
  const bool is_answered = Descriptor(dup(fileno(stream_.get()))).write_and_close(text) == 0 &&
                           getline(&line, &room, stream_.get()) > 0;
  const std::unique_ptr<char, void (*)(void*)> owned(line, std::free);
  if (!is_answered) fail<SystemError>("Python did not answer");
  Json answer = parse_document(line);
  if (const Json* refusal = optional_member(answer, "unsupported"))
    fail<UnsupportedError>("{}", refusal->get<std::string>());
  return answer;
}

RuleSet::Pass Host::pass(const std::string& name) {
  return [this, name](Graph& graph) {
    const Json answer = ask({{"pass", name}, {"graph", parse_document(to_json(graph))}});
    Edit(graph).run(answer);
    return answer.at("hits").get<int64_t>();
  };
}

const Graph& Host::pair_for(const Derivation& derivation) {
  const Json question = {{"derive", parse_document(call_as_json(derivation.node))},
                         {"wanted", derivation.is_wanted}};
  std::unique_ptr<Graph>& pair =
      pairs_[question.dump(-1, ' ', true, Json::error_handler_t::replace)];
  if (!pair) {
    pair = parse_json(ask(question).at("pair").dump(), derivation.node.call().graph().shared_ops(),
                      "its registered derivative");
  }
  return *pair;
}

std::vector<std::string> Host::run_library(const std::string& library) {
  const TemporaryDirectory folder;
  write_file(folder.path() / "weights.so", library);
  const Json answer = ask({{"run", folder.path() / "weights.so"}});
  std::vector<std::string> storages;
  for (const Json& file : answer.at("outputs"))
    storages.push_back(read_file(file.get<std::string>()));
  return storages;
}

Derivative Host::derivative() {
  return [this](Builder& builder, const Derivation& derivation) {
    return autodiff::inline_backward(builder, pair_for(derivation), derivation);
  };
}

}  // namespace graphopt

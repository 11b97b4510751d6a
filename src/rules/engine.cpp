#include "rules/engine.h"

#include <algorithm>
#include <ranges>

#include "graphopt/passes.h"
#include "ir/subgraphs.h"
#include "rules/language/calls.h"
#include "rules/match/matcher.h"
#include "rules/match/module_binding.h"
#include "rules/rewrite/editing.h"
#include "rules/rewrite/packing.h"
#include "rules/rewrite/rehearsal.h"
#include "rules/rewrite/user_pass.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

std::string describe_step(const Site& site) {
  const Rule& rule = *site.rule;
  // A view that changes nothing is often the caller's, and would name the wrong module.
  const Value* last = site.outputs[0];
  while (last->producer()->is_view()) {
    const Value* viewed = last->producer()->operands()[0];
    if (viewed->type() != last->type() || std::ranges::count(site.nodes, viewed->producer()) == 0)
      break;
    last = viewed;
  }
  return fmt::format("rule '{}' ({}) at {}", rule.name,
                     rule.is_built_in ? "built in" : without_folders(rule.location),
                     describe(*last->producer()));
}

// Ranks pair their collectives by order alone.
void check_order_of_collectives(Graph& graph, std::vector<Node*> as_captured) {
  std::erase_if(as_captured,
                [](const Node* n) { return n->is_erased() || !n->op().traits.collective; });
  const auto swapped = std::ranges::adjacent_find(as_captured, [&](const Node* a, const Node* b) {
    return a->phase == b->phase && graph.precedes(*b, *a);
  });
  if (swapped != as_captured.end())
    fail("rewriting would move {} after {}", describe(*swapped[0]), describe(*swapped[1]));
}

Book built_in_book(std::string_view text, OpTable& ops) {
  Book book{parse_rules(text, "<built-in rules>", ops)};
  for (Entry& entry : book.entries) entry.rules[0].is_built_in = true;
  return book;
}

}  // namespace

Engine::Engine(Graph& graph, const std::optional<RuleSet>& rules,
               const std::vector<std::string>& explained, size_t most_steps)
    : graph_(graph),
      book_(std::make_shared<const Book>(rules ? Book::of(*rules) : Book())),
      tally_(std::make_shared<Tally>(*book_, explained)),
      most_steps_(most_steps),
      rewriter_(graph, false),
      draw_sites_(graph),
      loop_watch_(graph) {
  if (rules && &graph.ops() != rules->ops().get())
    fail("the graph was not read with the op table of its rules");
  for (const Entry& entry : book_->entries) {
    for (const Rule& rule : entry.rules) {
      check_calls(rule, graph.ops());
      // In a group, a site's operands may have other types by the time that it is rewritten.
      calls_declared_op_[&rule] = !entry.is_group && calls_declared_op(rule, graph.ops());
    }
  }
}

Engine::Engine(Graph& subgraph, const Engine& outer, const Node& owner)
    : graph_(subgraph),
      book_(outer.book_),
      tally_(outer.tally_),
      most_steps_(outer.most_steps_),
      outer_phase_(outer.outer_phase_.value_or(owner.phase)),
      rewriter_(subgraph, outer.rewriter_.may_differentiate(owner)),
      draw_sites_(subgraph),
      loop_watch_(subgraph),
      log_(outer.log_),
      calls_declared_op_(outer.calls_declared_op_) {}

void Engine::log_to(std::vector<LoggedRewrite>& log) {
  log_ = &log;
  tally_->explain_all();
}

void Engine::rewrite() {
  const std::vector<Entry>& entries = book_->entries;
  if (entries.empty()) return;
  // Passes alone need no flow, but the fusions after them do.
  const auto has_rules = [](const Entry& entry) { return !entry.rules.empty(); };
  const bool needs_gradient_flow =
      std::ranges::any_of(entries, has_rules) || !fusion_rules(graph_, {}).empty();
  run_stage(needs_gradient_flow, [&] {
    run_rules(*book_);
    run_in_subgraphs();
    for (const Entry& entry : entries) {
      if (entry.pass && !outer_phase_) run_pass(entry);
    }
  });
}

void Engine::recompose(std::string_view rules) {
  built_in_.push_back(built_in_book(rules, graph_.ops()));
  if (!rules.empty()) run_stage(true, [&] { run_rules(built_in_.back()); });
}

void Engine::fuse(const FusionLimits& limits) {
  const Book& book =
      built_in_.emplace_back(built_in_book(fusion_rules(graph_, limits), graph_.ops()));
  if (!book.entries.empty()) {
    limits_ = &limits;
    run_stage(true, [&] {
      for (const Entry& entry : book.entries) run_rule(entry.rules[0]);
    });
    limits_ = nullptr;
  }
  remove_identities(graph_);  // the taps, which double the size of backward
}

void Engine::pack_saved() {
  rewriter_.forget_gradients();
  const size_t guards = graph_.guards().size();
  for (const Entry& entry : book_->entries) {
    if (!entry.pass && entry.rules[0].target == Rule::Target::Saved) run_rule(entry.rules[0]);
  }
  remove_pins(graph_);
  for (const Guard& guard : std::span(graph_.guards()).subspan(guards))
    tally_->note_size_condition(guard.condition);
}

bool Engine::take_step(std::string description) {
  if (tally_->steps.size() >= most_steps_) return false;
  tally_->steps.push_back(std::move(description));
  return true;
}

void Engine::run_stage(bool needs_gradient_flow, const std::function<void()>& stage) {
  const std::vector<Node*> nodes = graph_.nodes();
  const size_t guards = graph_.guards().size();
  if (!std::ranges::is_sorted(nodes, {}, &Node::phase)) sort_graph(graph_);
  if (needs_gradient_flow && rewrite_count_ == 0) rewriter_.trace_gradients();
  index_ = {};
  for (Node* node : graph_.nodes()) index_.add(node);
  stage();
  rewriter_.retyper().restore_outputs();
  check_order_of_collectives(graph_, nodes);
  for (const Guard& guard : std::span(graph_.guards()).subspan(guards))
    tally_->note_size_condition(guard.condition);
}

// Groups and rules over modules apply once. Others go round until each has had its last chance.
void Engine::run_rules(const Book& book) {
  const std::vector<Entry>& entries = book.entries;
  for (size_t turn = 0, idle = 0; idle < entries.size(); ++turn) {
    const Entry& entry = entries[turn % entries.size()];
    const int64_t before = rewrite_count_;
    if (entry.is_group) {
      if (turn < entries.size()) run_group(entry);
    } else if (!entry.pass) {
      const Rule::Target target = entry.rules[0].target;
      if (target == Rule::Target::Pattern ||
          (target == Rule::Target::Module && turn < entries.size()))
        run_rule(entry.rules[0]);
    }
    idle = rewrite_count_ == before ? idle + 1 : 0;
  }
}

void Engine::run_in_subgraphs() {
  for (Node* node : graph_.nodes()) {
    if (!is_control_flow(node->op())) continue;
    std::vector<Arg> args = node->args();
    for (Arg& arg : args) {
      if (!arg.is<Subgraph>()) continue;
      std::unique_ptr<Graph> subgraph = arg.as<Subgraph>()->clone();
      const size_t guards = subgraph->guards().size();
      Engine inner(*subgraph, *this, *node);
      in_context([&] { return "in " + describe(*node); }, [&] { inner.rewrite(); });
      if (inner.rewrite_count_ == 0) continue;
      for (const auto& [condition, reason] : std::span(subgraph->guards()).subspan(guards))
        graph_.require(condition, reason);
      rewrite_count_ += inner.rewrite_count_;
      arg = Subgraph(std::move(subgraph));
    }
    if (args == node->args()) continue;
    const Types before = infer(node->call());
    graph_.set_args(*node, std::move(args));
    in_context([&] { return "the rules inside " + describe(*node); },
               [&] {
                 if (infer(node->call()) != before) fail("they must keep the types of its results");
               });
  }
}

bool Engine::applies_in(const Rule& rule, Phase phase) const {
  return outer_phase_.value_or(phase) == Phase::Forward ? rule.in_forward : rule.in_backward;
}

void Engine::run_rule(const Rule& rule) {
  const bool is_a_step = !rule.is_built_in || limits_ != nullptr;
  find_sites(rule, [&](Site site) {
    if (!is_a_step || take_step(describe_step(site))) apply({std::move(site)});
  });
}

// The sites are all found first. Types are checked only when all are rewritten.
void Engine::run_group(const Entry& group) {
  std::vector<Site> sites;
  std::unordered_set<const Node*> taken;
  std::vector<std::string> idle;
  for (const Rule& rule : group.rules) {
    const size_t count = sites.size();
    find_sites(rule, [&](Site site) {
      const auto is_taken = [&](const Value* output) { return taken.contains(output->producer()); };
      if (std::ranges::any_of(site.outputs, is_taken)) return;
      taken.insert(site.nodes.begin(), site.nodes.end());
      sites.push_back(std::move(site));
    });
    if (sites.size() == count) idle.push_back(rule.name);
  }
  if (!idle.empty()) {
    for (const Site& site : sites) {
      tally_->note_miss(*site.rule, site.outputs[0], describe(*site.outputs[0]->producer()),
                        {std::numeric_limits<int>::max(),
                         fmt::format("it matches, but '{}' of its group '{}' matches nowhere",
                                     idle[0], group.name)});
    }
    return;
  }
  if (!take_step(fmt::format("group '{}'", group.name))) return;
  std::ranges::sort(sites, [&](const Site& a, const Site& b) {
    return graph_.precedes(*a.outputs[0]->producer(), *b.outputs[0]->producer());
  });
  in_context([&] { return tally_->steps.back(); }, [&] { apply(std::move(sites)); });
}

void Engine::run_pass(const Entry& entry) {
  if (!take_step(fmt::format("pass '{}'", entry.name))) return;
  ++rewrite_count_;
  log_rewrite(log_, graph_, entry.name, nullptr, [&] {
    const auto [hits, edited] =
        in_context([&] { return tally_->steps.back(); },
                   [&] { return run_user_pass(graph_, entry, rewriter_.retyper()); });
    tally_->note_pass(entry.name, hits);
    edited_.insert(edited.begin(), edited.end());
  });
}

void Engine::find_sites(const Rule& rule, const Consumer& consume) {
  switch (rule.target) {
    case Rule::Target::Pattern:
      return find_patterns(rule, consume);
    case Rule::Target::Module:
      return find_modules(rule, consume);
    case Rule::Target::Saved:
      return find_saved(rule, consume);
  }
}

std::string Engine::object_to(Site& site) {
  const Rule& rule = *site.rule;
  if (rule.backward && graph_.has_backward && rewriter_.flow() == nullptr)
    return "a pass has changed the graph before its gradients were traced";
  std::string reason = rewriter_.object_to(site, calls_declared_op_[&rule]);
  if (limits_ == nullptr) return reason;
  if (reason.empty()) reason = object_to_fusion(site, rewriter_.flow(), edited_, *limits_);
  if (!reason.empty()) tally_->note_refusal(site, reason);
  return reason;
}

// From the last node to the first, so that of two matches that nest, the larger is found.
void Engine::find_patterns(const Rule& rule, const Consumer& consume) {
  const ModuleSelection selection(graph_, rule);
  const auto objection = [&](Site& site) -> std::string {
    return selection.contains(*site.outputs[0]->producer())
               ? object_to(site)
               : "it is not in a module that the rule selects";
  };
  const bool is_explained = tally_->is_explained(rule);
  const std::set<const Value*>& done = done_[rule.is_built_in ? rule.location : rule.name];
  Matcher matcher(rule, objection, is_explained);
  index_.search(rule, is_explained, [&](const Node& node) {
    for (Value* root : node.results()) {
      if (node.is_erased() || !applies_in(rule, node.phase)) break;
      if (root == nullptr || !root->is_used() || done.contains(root)) continue;
      if (std::optional<Site> site = matcher.match(root)) {
        consume(*std::move(site));
      } else if (matcher.miss().progress > 0) {
        tally_->note_miss(rule, root, describe(node), matcher.miss());
      }
    }
  });
  if (rule.is_built_in) return;
  for (const Condition& condition : matcher.size_conditions())
    tally_->note_size_condition(condition);
}

void Engine::find_modules(const Rule& rule, const Consumer& consume) {
  if (!applies_in(rule, Phase::Forward)) return;
  const auto now = [&](Value* value) { return current(value); };
  std::vector<std::tuple<const Module*, std::string, Miss>> misses;
  for (const ModuleSelection::Region& region : ModuleSelection(graph_, rule).regions()) {
    std::variant<Site, Miss> outcome = match_region(rule, region, now, tally_->read_attributes);
    if (Site* site = std::get_if<Site>(&outcome)) {
      if (done_[rule.name].contains(site->outputs[0])) continue;
      if (std::string objection = object_to(*site); !objection.empty())
        outcome = Miss{1, std::move(objection)};
    }
    if (const Miss* miss = std::get_if<Miss>(&outcome)) {
      const Module& module = graph_.modules[region.module];
      misses.emplace_back(&module, fmt::format("module {} ({})", module.path, module.class_name),
                          *miss);
    } else {
      consume(std::get<Site>(std::move(outcome)));
    }
  }
  for (const auto& [module, where, miss] : std::views::reverse(misses))
    tally_->note_miss(rule, module, where, miss);
}

void Engine::find_saved(const Rule& rule, const Consumer& consume) {
  const ModuleSelection selection(graph_, rule);
  for (Value* value : graph_.saved()) {
    // Inputs and outputs are in memory anyway.
    Node* node = value->producer();
    if (node == nullptr || !value->exits().empty() || is_pin(*node)) continue;
    Site site{.rule = &rule, .bindings = Bindings(rule.variables.size()), .outputs = {value}};
    site.bindings[rule.patterns[0]->operands[0]->slot] = value;
    std::optional<Miss> miss = selection.contains(*node)
                                   ? complete(site, {}, true)
                                   : Miss{0, "it is not in a module that the rule selects"};
    if (std::string objection = miss ? "" : object_to(site); !objection.empty())
      miss = {1, std::move(objection)};
    if (miss) {
      tally_->note_miss(rule, value, describe(*node), *miss);
    } else {
      consume(std::move(site));
    }
  }
}

Value* Engine::current(Value* value) const {
  while (replaced_.contains(value)) value = replaced_.at(value);
  return value;
}

void Engine::apply(std::vector<Site> sites) {
  const Rule& first = *sites[0].rule;
  const std::string name = first.is_built_in ? first.name + " (built in)" : first.name;
  std::unordered_map<Value*, Value*> in_group;
  const auto now = [&](Value* value) { return in_group.contains(value) ? in_group[value] : value; };
  Rewriter::Commit commit;
  log_rewrite(log_, graph_, name, sites[0].outputs[0]->producer(), [&] {
    for (Site& site : sites) {
      for (std::optional<Arg>& bound : site.bindings) {
        if (bound) bound = bound->map_values(now);
      }
      for (auto& twin : site.twins) twin.second = now(twin.second);
      const auto is_replaced = [&](const Node* node) {
        return node->is_erased() || std::ranges::any_of(node->results(), [&](Value* result) {
                 return in_group.contains(result);
               });
      };
      if (!in_group.empty() && (std::ranges::any_of(site.nodes, is_replaced) ||
                                !rewriter_.object_to_cycle(site).empty()))
        fail("its rules overlap: {} is no longer as it matched", describe_step(site));
      const Rewrite& rewrite = rewriter_.apply(std::move(site));
      for (size_t i = 0; i < rewrite.replacements.size(); ++i)
        in_group[rewrite.site.outputs[i]] = rewrite.replacements[i];
    }
    commit = rewriter_.commit();
  });
  for (const Rewrite& rewrite : commit.rewrites) record(rewrite);
  for (Node* node : commit.derived) index_.add(node);
}

void Engine::record(const Rewrite& rewrite) {
  const Site& site = rewrite.site;
  const Rule& rule = *site.rule;
  ++rewrite_count_;
  tally_->note_hit(rewrite);
  // An output that stays must not be matched again, nor what it only reshapes or copies.
  for (Value* output : site.outputs) {
    if (output->producer()->is_erased()) continue;
    for (const Value* value : Reader(true).reshapes(output)) {
      if (std::ranges::count(site.nodes, value->producer()) > 0)
        done_[rule.is_built_in ? rule.location : rule.name].insert(value);
    }
  }
  for (size_t i = 0; i < rewrite.replacements.size() && !graph_.modules.empty(); ++i) {
    if (current(rewrite.replacements[i]) != site.outputs[i])
      replaced_[site.outputs[i]] = rewrite.replacements[i];
  }
  if (!rule.is_built_in && (rule.in_backward || !rule.unpacking.empty())) {
    std::vector<Value*> values = rewrite.replacements;
    for (const Node* node : rewrite.added) {
      edited_.insert(node);
      std::ranges::copy_if(node->results(), std::back_inserter(values), std::identity());
    }
    for (const Value* value : values) edited_.insert(value->users().begin(), value->users().end());
  }
  draw_sites_.follow(site.nodes, rewrite.added);
  for (Node* node : rewrite.added) index_.add(node);
  for (const Value* replacement : rewrite.replacements) index_.refresh_users(*replacement);
  loop_watch_.follow(rewrite);
}

}  // namespace graphopt::rules

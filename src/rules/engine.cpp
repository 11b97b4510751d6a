#include "rules/engine.h"

#include <algorithm>
#include <ranges>

#include "graphopt/passes.h"
#include "rules/language/calls.h"
#include "rules/match/matcher.h"
#include "rules/match/modules.h"
#include "rules/rewrite/editing.h"
#include "rules/rewrite/packing.h"
#include "rules/rewrite/rehearsal.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// Rules loop if they rewrite their own results this many times over, or if by doing so they make
// the graph this many times larger.
constexpr int kLongestLineage = 200;
constexpr size_t kMostGrowth = 20;
constexpr size_t kSmallGraph = 1000;

constexpr size_t kMissesShown = 5;

std::string describe_step(const Site& site) {
  return fmt::format("rule '{}' ({}) at {}", site.rule->name, site.rule->location,
                     describe(*site.outputs[0]->producer()));
}

bool has_backward_halves(const Book& book) {
  return std::ranges::any_of(book.entries, [](const Entry& entry) {
    return std::ranges::any_of(entry.rules,
                               [](const Rule& rule) { return rule.backward.has_value(); });
  });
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

}  // namespace

Engine::Engine(Graph& graph, const std::optional<RuleSet>& rules,
               const std::vector<std::string>& explained, size_t most_steps)
    : graph_(graph),
      book_(rules ? Book::of(*rules) : Book()),
      most_steps_(most_steps),
      rewriter_(graph),
      draw_sites_(graph) {
  if (rules && &graph.ops() != rules->ops().get())
    fail("the graph was not read with the op table of its rules");
  for (const Entry& entry : book_.entries) {
    if (entry.pass) progress_[entry.name].report.name = entry.name;
    for (const Rule& rule : entry.rules) {
      check_calls(rule, graph.ops());
      progress_[rule.name].report = {.name = rule.name, .location = rule.location};
      // In a group, a site's operands may have other types by the time that it is rewritten.
      progress_[rule.name].needs_rehearsal =
          !entry.is_group && calls_declared_op(rule, graph.ops());
    }
  }
  for (const std::string& name : explained) {
    if (!progress_.contains(name)) {
      fail("there is no rule named '{}' among [{}]", name,
           fmt::join(std::views::keys(progress_), ", "));
    }
    progress_[name].is_explained = true;
  }
}

void Engine::log_to(std::vector<LoggedRewrite>& log) {
  log_ = &log;
  for (auto& [name, progress] : progress_) progress.is_explained = true;
}

void Engine::rewrite(Fusions fusions) {
  if (fusions != Fusions::None) fusions_ = fusions_for(graph_, fusions);
  if (book_.entries.empty() && fusions_.entries.empty()) return;
  const std::vector<Node*> nodes = graph_.nodes();
  if (!std::ranges::is_sorted(nodes, {}, &Node::phase)) sort_graph(graph_);
  most_nodes_ = kMostGrowth * std::max(nodes.size(), kSmallGraph);
  if (graph_.has_backward && (has_backward_halves(book_) || has_backward_halves(fusions_)))
    rewriter_.trace_gradients();
  for (Node* node : graph_.nodes()) index_.add(node);

  // Groups and rules over modules apply once. Others go round until each has had its last chance.
  const std::vector<Entry>& entries = book_.entries;
  for (size_t turn = 0, idle = 0; idle < entries.size(); ++turn) {
    const Entry& entry = entries[turn % entries.size()];
    const size_t steps = steps_.size();
    if (entry.is_group) {
      if (turn < entries.size()) run_group(entry);
    } else if (!entry.pass) {
      const Rule::Target target = entry.rules[0].target;
      if (target == Rule::Target::Pattern ||
          (target == Rule::Target::Module && turn < entries.size()))
        run_rule(entry.rules[0]);
    }
    idle = steps_.size() == steps ? idle + 1 : 0;
  }
  for (const Entry& entry : entries) {
    if (entry.pass) run_pass(entry);
  }
  if (!has_edited_backward()) {
    is_fusing_ = true;
    for (const Entry& entry : fusions_.entries) run_rule(entry.rules[0]);
  }
  rewriter_.retyper().restore_outputs();
  check_order_of_collectives(graph_, nodes);
  if (fusions != Fusions::None)
    remove_identities(graph_);  // the taps, which double the size of backward
}

bool Engine::has_edited_backward() const {
  return std::ranges::any_of(book_.entries, [&](const Entry& entry) {
    return entry.pass || std::ranges::any_of(entry.rules, [&](const Rule& rule) {
             return (rule.in_backward || !rule.unpacking.empty()) &&
                    progress_.at(rule.name).report.hits > 0;
           });
  });
}

void Engine::pack_saved() {
  for (const Entry& entry : book_.entries) {
    if (!entry.pass && entry.rules[0].target == Rule::Target::Saved) run_rule(entry.rules[0]);
  }
  remove_pins(graph_);
}

void Engine::run_rule(const Rule& rule) {
  find_sites(rule, [&](const Site& site) {
    if (!may_step()) return;
    steps_.push_back(describe_step(site));
    apply(site);
    rewriter_.retyper().check();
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
      note_miss(*site.rule, site.outputs[0]->id(), describe(*site.outputs[0]->producer()),
                {std::numeric_limits<int>::max(),
                 fmt::format("it matches, but '{}' of its group '{}' matches nowhere", idle[0],
                             group.name)});
    }
    return;
  }
  if (!may_step()) return;
  steps_.push_back(fmt::format("group '{}'", group.name));
  std::ranges::sort(sites, [&](const Site& a, const Site& b) {
    return graph_.precedes(*a.outputs[0]->producer(), *b.outputs[0]->producer());
  });
  std::unordered_map<Value*, Value*> replaced;
  const auto current = [&](Value* value) {
    return replaced.contains(value) ? replaced[value] : value;
  };
  for (Site& site : sites) {
    for (std::optional<Arg>& bound : site.bindings) {
      if (bound) bound = bound->map_values(current);
    }
    for (auto& twin : site.twins) twin.second = current(twin.second);
    if (std::ranges::any_of(site.nodes, &Node::is_erased) || !rewriter_.object_to(site).empty()) {
      fail("the rules of group '{}' overlap: {} is no longer as it matched", group.name,
           describe_step(site));
    }
    const std::vector<Value*> outputs = site.outputs;
    const Rewrite rewrite = apply(site);
    for (size_t i = 0; i < rewrite.replacements.size(); ++i)
      replaced[outputs[i]] = rewrite.replacements[i];
  }
  rewriter_.retyper().check();
}

void Engine::run_pass(const Entry& entry) {
  if (!may_step()) return;
  steps_.push_back(fmt::format("pass '{}'", entry.name));
  Retyper& retyper = rewriter_.retyper();
  in_context([&] { return steps_.back(); },
             [&] {
               // What each node was typed for, since the pass may change any operand or any type.
               std::unordered_map<const Node*, std::vector<TensorType>> before;
               for (const Node* node : graph_.nodes()) {
                 for (const Value* operand : node->operands())
                   before[node].push_back(operand->type());
               }
               log_rewrite(log_, graph_, entry.name, nullptr, [&] {
                 progress_[entry.name].report.hits = entry.pass(graph_);
                 sort_graph(graph_);
                 eliminate_dead_code(graph_);
               });
               for (Node* node : graph_.nodes()) {
                 const std::vector<Value*> operands = node->operands();
                 const std::vector<TensorType>& types = before[node];
                 for (size_t i = 0; i < std::min(operands.size(), types.size()); ++i) {
                   if (operands[i]->type() == types[i]) continue;
                   retyper.changed(
                       *operands[i], types[i],
                       std::make_shared<const Cause>(entry.name, operands[i]->name(), operands[i]));
                 }
               }
               retyper.check();
               verify(graph_);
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

// From the last node to the first, so that of two matches that nest, the larger is found.
void Engine::find_patterns(const Rule& rule, const Consumer& consume) {
  Progress& progress = progress_[rule.name];
  const ModuleSelection selection(graph_, rule);
  const auto objection = [&](const Site& site) -> std::string {
    if (!selection.contains(*site.outputs[0]->producer()))
      return "it is not in a module that the rule selects";
    if (std::string reason = rewriter_.object_to(site); !reason.empty()) return reason;
    return is_fusing_ ? object_to_fusion(site, rewriter_.flow()) : object_to_operands(site);
  };
  Matcher matcher(rule, objection, progress.is_explained);
  index_.search(rule, progress.is_explained, [&](const Node& node) {
    for (Value* root : node.results()) {
      if (node.is_erased() || !(node.phase == Phase::Forward ? rule.in_forward : rule.in_backward))
        break;
      if (root == nullptr || !root->is_used() || progress.done.contains(root)) continue;
      if (std::optional<Site> site = matcher.match(root)) {
        progress.misses.erase(root->id());
        consume(*std::move(site));
      } else if (matcher.miss().progress > 0) {
        note_miss(rule, root->id(), describe(node), matcher.miss());
      }
    }
  });
}

void Engine::find_modules(const Rule& rule, const Consumer& consume) {
  for (const ModuleSelection::Region& region : ModuleSelection(graph_, rule).regions()) {
    std::variant<Site, Miss> outcome = match_region(rule, region);
    if (const Site* site = std::get_if<Site>(&outcome)) {
      std::string objection = rewriter_.object_to(*site);
      if (objection.empty()) objection = object_to_operands(*site);
      if (!objection.empty()) outcome = Miss{1, std::move(objection)};
    }
    if (const Miss* miss = std::get_if<Miss>(&outcome)) {
      const Module& module = graph_.modules[region.module];
      note_miss(rule, region.module, fmt::format("module {} ({})", module.path, module.class_name),
                *miss);
    } else {
      consume(std::get<Site>(std::move(outcome)));
    }
  }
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
    if (std::string objection = miss ? "" : object_to_operands(site); !objection.empty())
      miss = {1, std::move(objection)};
    if (miss) {
      note_miss(rule, value->id(), describe(*node), *miss);
    } else {
      consume(std::move(site));
    }
  }
}

std::string Engine::object_to_operands(const Site& site) {
  return progress_[site.rule->name].needs_rehearsal ? rehearse(graph_, site) : "";
}

void Engine::note_miss(const Rule& rule, int place, const std::string& where, const Miss& miss) {
  Progress& progress = progress_[rule.name];
  if (progress.is_explained)
    progress.misses.try_emplace(place, miss.progress, fmt::format("{}: {}", where, miss.reason));
}

Rewrite Engine::apply(const Site& site) {
  Progress& progress = progress_[site.rule->name];
  Rewrite rewrite;
  log_rewrite(log_, graph_, site.rule->name, site.outputs[0]->producer(),
              [&] { rewrite = rewriter_.apply(site); });
  // An output that stays must not be matched again, nor what it only reshapes or copies.
  for (Value* output : site.outputs) {
    if (output->producer()->is_erased()) continue;
    for (const Value* value : Reader(true).reshapes(output)) {
      if (std::ranges::count(site.nodes, value->producer()) > 0) progress.done.insert(value);
    }
  }
  draw_sites_.follow(site.nodes, rewrite.added);
  ++progress.report.hits;
  progress.report.replaced_backwards += static_cast<int64_t>(rewrite.replaced_backward);
  progress.report.recomputed_nodes += rewrite.recomputed;
  for (Node* node : rewrite.added) index_.add(node);
  for (const Value* replacement : rewrite.replacements) index_.refresh_users(*replacement);
  watch_for_loop(site, rewrite);
  return rewrite;
}

void Engine::watch_for_loop(const Site& site, const Rewrite& rewrite) {
  std::shared_ptr<const Lineage> longest;
  for (const Node* node : site.nodes) {
    const auto found = lineages_.find(node);
    if (found != lineages_.end() && (!longest || found->second->length > longest->length))
      longest = found->second;
  }
  const auto lineage =
      std::make_shared<const Lineage>(longest ? longest->length + 1 : 1, site.rule, longest);
  for (const Node* node : rewrite.added) lineages_[node] = lineage;
  if (!longest || (lineage->length < kLongestLineage && graph_.node_count() < most_nodes_)) return;

  std::map<std::string, int> counts;
  for (const Lineage* step = lineage.get(); step != nullptr; step = step->before.get()) {
    ++counts[fmt::format("'{}' ({})", step->rule->name, step->rule->location)];
  }
  std::erase_if(counts, [](const auto& entry) { return entry.second < 2; });
  if (counts.empty()) return;
  fail(
      "rewriting does not end: {} keep{} matching what {} made, as at {}\n"
      "  help: add a 'where' that the result fails; or, to put an op after a value, name it in "
      "'match' and use the name",
      fmt::join(std::views::keys(counts), " and "), counts.size() == 1 ? "s" : "",
      counts.size() == 1 ? "it" : "they", describe(*site.outputs[0]->producer()));
}

std::vector<RuleReport> Engine::reports() const {
  std::vector<RuleReport> reports;
  const auto add = [&](const std::string& name, const char* nothing_close) {
    const Progress& progress = progress_.at(name);
    RuleReport& report = reports.emplace_back(progress.report);
    const auto all = std::views::values(progress.misses);
    std::vector<Miss> misses(all.begin(), all.end());
    std::ranges::stable_sort(misses, std::greater(), &Miss::progress);
    for (const Miss& miss : misses | std::views::take(kMissesShown))
      report.misses.push_back(miss.reason);
    if (progress.is_explained && misses.empty() && report.hits == 0)
      report.misses.emplace_back(nothing_close);
  };
  for (const Entry& entry : book_.entries) {
    if (entry.pass) add(entry.name, "a pass does not say why it leaves a node");
    for (const Rule& rule : entry.rules) {
      add(rule.name,
          rule.target == Rule::Target::Module  ? "no module that made a node has that class or path"
          : rule.target == Rule::Target::Saved ? "forward saves nothing but inputs and outputs"
                                               : "no node has the op that the pattern ends with");
    }
  }
  return reports;
}

}  // namespace graphopt::rules

// What each rule has done so far, and where it has missed.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "graphopt/compile.h"
#include "rules/rewrite/rewriter.h"

namespace graphopt::rules {

class Tally {
 public:
  // Throws an InputError if one of `explained` is not in the book.
  Tally(const Book& book, const std::vector<std::string>& explained);

  void explain_all();
  [[nodiscard]] bool is_explained(const Rule& rule) const;

  // `place` stands for the site, so that a later attempt there replaces an earlier one.
  void note_miss(const Rule& rule, const void* place, const std::string& where, const Miss& miss);
  void note_hit(const Rewrite& rewrite);
  void note_pass(const std::string& name, int64_t hits) { rules_.at(name).report.hits = hits; }
  void note_refusal(const Site& fusion, const std::string& reason);
  void note_size_condition(const Condition& condition);

  // The rewrites that --verify can bisect: "rule 'fuse' at forward node...", and so on.
  std::vector<std::string> steps;
  std::set<std::string> read_attributes;

  [[nodiscard]] std::vector<RuleReport> rule_reports() const;
  // Fills in all that the report says of rewriting, other than Report::rules.
  void add_to(Report& report) const;

 private:
  // In the order in which the places were first seen.
  struct Misses {
    std::map<const void*, size_t> positions;
    std::vector<std::optional<Miss>> entries;

    void add(const void* place, Miss miss);
    void remove(const void* place);
    [[nodiscard]] std::vector<std::string> closest(size_t count) const;
  };
  struct Progress {
    RuleReport report;
    bool is_explained = false;
    std::string if_nothing_is_close;
    Misses misses;
  };

  std::vector<std::string> order_;
  std::map<std::string, Progress> rules_;
  std::map<std::string, Progress> fusions_;
  std::vector<std::string> size_conditions_;
};

}  // namespace graphopt::rules

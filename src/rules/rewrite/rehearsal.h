// Builds a site's replacement on trial, to learn about it before the site is rewritten.
#pragma once

#include <string>
#include <vector>

#include "graphopt/builder.h"
#include "rules/match/site.h"

namespace graphopt::rules {

// Whether the rule's replacement calls an op that has a shape function, which could refuse a site.
bool calls_declared_op(const Rule& rule, OpTable& ops);

// Its nodes, and those that `builder` adds later, stand at the end of the graph while it lives.
class Rehearsal {
 public:
  Rehearsal(Graph& graph, const Site& site);
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  ~Rehearsal();

  Builder builder;
  std::vector<Node*> nodes;
  // One for each of the site's outputs; or none, if building failed.
  std::vector<Value*> replacements;
  const Op* last_op = nullptr;  // that was called, with or without success
  std::string refusal;          // by a shape function

 private:
  size_t guard_count_;
};

// A named pattern's spellings differ in the dtype that they give, and a replacement gets that one.
void convert_as_matched(Builder& builder, const Site& site, std::vector<Value*>& replacements);

}  // namespace graphopt::rules

#include <map>
#include <set>

#include "graphopt/library.h"
#include "support/format.h"

namespace graphopt {
namespace {

constexpr std::string_view kIntroduction = R"(# Supported ops

`graphopt ops` writes this page. Any ATen or custom op compiles: one that is not listed runs in libtorch,
as do the calls of a listed op that its code does not cover, such as those on complex numbers. The summary
of each compilation names them, and `--no-fallback` refuses them. [Correctness](correctness.md) has the
results on PyTorch's op suite.
)";

const char* heading_of(const Op& op) {
  if (op.traits.view) return "Views, which cost nothing";
  if (op.decompose) return "Decomposed into the others";
  if (!op.lower) return "Typed by graphopt, and run by libtorch";
  return op.traits.pointwise ? "Fused into their consumers" : "Reductions, scatters and routines";
}

std::string wrapped(const std::set<std::string>& names) {
  constexpr size_t kWidth = 104;
  std::string text;
  size_t line_start = 0;
  for (const std::string& name : names) {
    const bool fits = text.size() - line_start + name.size() < kWidth;
    if (!text.empty()) text += fits ? ", " : ",\n";
    if (!fits) line_start = text.size();
    text += fmt::format("`{}`", name);
  }
  return text;
}

}  // namespace

std::string list_ops() {
  std::map<std::string, std::set<std::string>> groups;
  const std::shared_ptr<OpTable> ops = standard_ops();
  for (const char* name_space : {"aten", "prims", "higher_order"}) {
    for (const Op* op : ops->overloads(name_space))
      groups[heading_of(*op)].emplace(op->name_space() == "aten" ? op->base_name() : op->family());
  }
  std::string page(kIntroduction);
  for (const auto& [heading, names] : groups)
    page += fmt::format("\n## {}\n\n{}\n", heading, wrapped(names));
  return page;
}

}  // namespace graphopt

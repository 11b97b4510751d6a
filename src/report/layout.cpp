#include <algorithm>
#include <map>
#include <sstream>

#include "report/scopes.h"
#include "support/files.h"
#include "support/format.h"
#include "support/process.h"

namespace graphopt::report {
namespace {

constexpr double kPixelsPerInch = 72;
constexpr double kBoxHeight = 38;
constexpr double kRankGap = 20;
constexpr size_t kLongestText = 34;

// The page cuts off what is longer, and sets the text in a font of these widths.
void measure(Box& box) {
  const auto width = [](const std::string& text, double letter) {
    return letter * static_cast<double>(std::min(text.size(), kLongestText));
  };
  const double marker = box.node == nullptr ? 16 : 0;
  box.size = {std::max(width(box.title, 7.3) + marker, width(box.note, 6.1)) + 20, kBoxHeight};
}

// Only sizes and arrows, so that the layers of a model are laid out once.
std::string dot_of(const Scope& scope) {
  std::string text = fmt::format(
      "digraph {{ ranksep={}; nodesep=0.2; node [shape=box, fixedsize=true, label=\"\"];\n"
      "edge [arrowhead=none];\n",
      kRankGap / kPixelsPerInch);
  for (const Box& box : scope.boxes) {
    text += fmt::format("{} [width={:.3f}, height={:.3f}];\n", &box - scope.boxes.data(),
                        box.size.x / kPixelsPerInch, box.size.y / kPixelsPerInch);
  }
  // Where groups depend on each other, the order of their first nodes decides which is above.
  for (const Arrow& arrow : scope.arrows)
    text += fmt::format("{} -> {}{};\n", arrow.from, arrow.to,
                        arrow.from > arrow.to ? " [constraint=false]" : "");
  return text + "}\n";
}

// Reads one graph of Graphviz's plain format.
void read_layout(std::istream& plain, Scope& scope) {
  std::map<std::pair<int, int>, Arrow*> arrows;
  for (Arrow& arrow : scope.arrows) arrows[{arrow.from, arrow.to}] = &arrow;
  for (std::string line; std::getline(plain, line) && line != "stop";) {
    std::istringstream words(line);
    const auto point = [&] {
      Point inches;
      words >> inches.x >> inches.y;
      return Point{inches.x * kPixelsPerInch, scope.size.y - inches.y * kPixelsPerInch};
    };
    std::string kind;
    int first = 0;
    words >> kind >> first;
    if (kind == "graph") {
      words >> scope.size.x >> scope.size.y;
      scope.size = {scope.size.x * kPixelsPerInch, scope.size.y * kPixelsPerInch};
    } else if (kind == "node") {
      scope.boxes.at(first).centre = point();
    } else if (int second = 0, count = 0; kind == "edge" && words >> second >> count) {
      for (std::vector<Point>& curve = arrows.at({first, second})->curve;
           std::ssize(curve) < count;)
        curve.push_back(point());
    }
  }
}

void stack(Scope& scope) {
  for (const Box& box : scope.boxes) scope.size.x = std::max(scope.size.x, box.size.x);
  for (Box& box : scope.boxes) {
    box.centre = {scope.size.x / 2, scope.size.y + kBoxHeight / 2};
    scope.size.y += kBoxHeight + kRankGap / 2;
  }
  scope.arrows.clear();
}

}  // namespace

bool lay_out(std::vector<Scope>& scopes) {
  std::map<std::string, std::vector<Scope*>> alike;
  for (Scope& scope : scopes) {
    for (Box& box : scope.boxes) measure(box);
    alike[dot_of(scope)].push_back(&scope);
  }
  std::string all;
  for (const auto& [text, group] : alike) all += text;
  const TemporaryDirectory folder;
  write_file(folder.path() / "scopes.dot", all);
  Finished dot;
  try {
    dot = run_program({"dot", "-q", "-Tplain", "scopes.dot"}, folder.path());
    if (!dot.succeeded) fail<SystemError>("dot failed");
  } catch (const SystemError&) {
    for (Scope& scope : scopes) stack(scope);
    return false;
  }
  std::istringstream plain(dot.output);
  for (const auto& [text, group] : alike) {
    const auto start = plain.tellg();
    for (Scope* scope : group) {
      plain.seekg(start);
      read_layout(plain, *scope);
    }
  }
  return true;
}

}  // namespace graphopt::report

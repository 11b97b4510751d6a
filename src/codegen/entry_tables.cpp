// Joins the programs of a library's entry points.
#include <algorithm>
#include <unordered_set>

#include "codegen/source.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {

void Source::add_code_of(const Source& other) {
  routines.insert(other.routines.begin(), other.routines.end());
  for (const auto& function : other.natives) {
    if (std::ranges::count(natives, function) == 0) natives.push_back(function);
  }
  std::unordered_set<std::string> bodies;
  for (const KernelText& kernel : kernels) bodies.insert(kernel.body);
  std::ranges::copy_if(other.kernels, std::back_inserter(kernels),
                       [&](const KernelText& kernel) { return !bodies.contains(kernel.body); });
}

Source join_entry_points(const std::vector<EntrySource>& entries, bool has_weights_beside) {
  Source library{.description = entries.front().cases.front().description};
  std::vector<std::string> rows;
  for (const auto& [name, cases] : entries) {
    const std::string space = fmt::format("entry_{}", rows.size());
    library.tables += fmt::format("namespace {} {{\n\n", space);
    // The first one's description is the library's.
    if (!rows.empty())
      library.tables += fmt::format("static const char description[] = {};\n\n",
                                    quote(cases.front().description));
    std::vector<std::string> programs;
    for (const Source& source : cases) {
      library.add_code_of(source);
      library.tables += fmt::format("namespace case_{0} {{\n\n{1}}}  // namespace case_{0}\n\n",
                                    programs.size(), source.tables);
      programs.push_back(fmt::format("&case_{}::program", programs.size()));
    }
    library.tables +=
        fmt::format("static const Program* const cases[] = {{{}}};\n\n}}  // namespace {}\n\n",
                    fmt::join(programs, ", "), space);
    rows.push_back(fmt::format("{{{}, {{{}::cases, {}}}}}", quote(name), space, programs.size()));
  }
  library.tables += fmt::format(
      "static const EntryPoint entry_points[] = {{{}}};\n"
      "extern \"C\" const Library graphopt_tables = {{{{entry_points, {}}}, {}}};\n\n",
      fmt::join(rows, ", "), rows.size(), has_weights_beside);
  return library;
}

}  // namespace graphopt

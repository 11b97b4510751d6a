#include <dlfcn.h>

#include <set>

#include "rules/language/syntax.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace {

void append(rules::Book& book, std::vector<rules::Entry> entries) {
  std::set<std::string> names;
  for (const auto* list : {&book.entries, &entries}) {
    for (const rules::Entry& entry : *list) {
      if (entry.pass && !names.insert(entry.name).second)
        fail("there is already a rule or a pass named '{}'", entry.name);
      for (const rules::Rule& rule : entry.rules) {
        if (!names.insert(rule.name).second && !rule.is_another_form)
          fail("{}: there is already a rule named '{}'", rule.location, rule.name);
      }
    }
  }
  std::ranges::move(entries, std::back_inserter(book.entries));
}

}  // namespace

RuleSet::RuleSet(std::shared_ptr<OpTable> ops)
    : ops_(std::move(ops)), book_(std::make_shared<rules::Book>()) {}

void RuleSet::parse(std::string_view text, const std::string& file) {
  append(*book_, rules::parse_rules(text, file, *ops_));
}

void RuleSet::read(const std::filesystem::path& file) {
  parse(read_text_file(file), file == "-" ? "<stdin>" : file.string());
}

void RuleSet::add_pass(std::string name, Pass pass) {
  if (!pass) fail("the pass '{}' is empty", name);
  append(*book_, {{.name = std::move(name), .pass = std::move(pass)}});
}

void RuleSet::load_plugin(const std::filesystem::path& library) {
  // Without a slash, dlopen would search the system's folders.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle == nullptr) fail("cannot load the plugin {}: {}", library.string(), dlerror());
  if (void* entry = dlsym(handle, "graphopt_plugin")) {
    in_context([&] { return library.string(); },
               [&] { reinterpret_cast<decltype(&graphopt_plugin)>(entry)(*this); });
  }
}

}  // namespace graphopt

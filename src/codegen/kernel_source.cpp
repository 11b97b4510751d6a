#include "codegen/kernel_source.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <memory>
#include <set>

#include "codegen/cxx_text.h"
#include "support/format.h"

namespace graphopt {
namespace {

// A mark is an opening character, a Role, a number and kClose. The opening and closing ones are
// control characters, which `quote` escapes in any text that comes from a graph.
constexpr char kOpen = '\1';
constexpr char kOpenSpecialized = '\2';
constexpr char kClose = '\3';

enum class Role : char { Index = 'i', Addend = 'a', Element = 'e', Real = 'r' };

// More than a network has sizes of layer, and far fewer than the steps of an unrolled loop over a
// growing prefix.
constexpr size_t kMostSpecializations = 32;
// A GPU's kernel takes at most 4 KB of arguments.
constexpr size_t kMostOpenConstants = 256;

template <class Number>
std::string marked(Role role, Number value) {
  return fmt::format("{}{}{}{}", kOpen, static_cast<char>(role), value, kClose);
}

struct Constant {
  Role role;
  bool is_specialized;
  std::string_view digits;

  template <class Number>
  [[nodiscard]] Number value() const {
    Number number{};
    std::from_chars(std::to_address(digits.begin()), std::to_address(digits.end()), number);
    return number;
  }

  [[nodiscard]] std::string literal() const {
    if (role == Role::Real) return cxx_double(value<double>());
    if (role != Role::Addend) return cxx_integer(value<int64_t>());
    return value<int64_t>() == 0 ? "" : " + " + cxx_integer(value<int64_t>());
  }
};

// A kernel's statements, taken apart at its marks.
struct Pattern {
  KernelSource* kernel;
  std::vector<std::string_view> code;  // before, between and after the constants
  std::vector<Constant> constants;

  explicit Pattern(KernelSource& source) : kernel(&source) {
    std::string_view rest = source.statements;
    for (size_t end = rest.find(kClose); end != std::string_view::npos; end = rest.find(kClose)) {
      size_t start = end;
      while (rest[start] != kOpen && rest[start] != kOpenSpecialized) --start;
      code.push_back(rest.substr(0, start));
      constants.push_back({static_cast<Role>(rest[start + 1]), rest[start] == kOpenSpecialized,
                           rest.substr(start + 2, end - start - 2)});
      rest.remove_prefix(end + 1);
    }
    code.push_back(rest);
  }

  [[nodiscard]] std::string filled(const std::function<std::string(size_t)>& constant) const {
    std::string text;
    for (size_t i = 0; i < constants.size(); ++i) text.append(code[i]).append(constant(i));
    return text.append(code.back());
  }

  [[nodiscard]] std::string without_constants() const {
    const std::string text = filled([&](size_t i) { return marked(constants[i].role, ""); });
    return kernel->enclose ? kernel->enclose(text, kernel->arguments) : text;
  }

  [[nodiscard]] std::string specialization() const {
    std::string text;
    for (const Constant& constant : constants)
      text.append(constant.is_specialized ? constant.digits : "").push_back(',');
    return text;
  }
};

using Family = std::vector<const Pattern*>;

// Returns the statement that reads it.
std::string add_argument(KernelSource& kernel, const Constant& constant, const std::string& name) {
  KernelArguments& arguments = kernel.arguments;
  if (constant.role == Role::Real) {
    arguments.reals.emplace_back(constant.value<double>());
    return fmt::format("  const f64 {} = call.reals[{}];\n", name, arguments.reals.size() - 1);
  }
  arguments.integers.emplace_back(constant.value<int64_t>());
  return fmt::format("  const {} {} = call.integers[{}];\n",
                     constant.role == Role::Element ? "i64" : kernel.index_type, name,
                     arguments.integers.size() - 1);
}

// The name of the argument that each constant becomes; empty for one that stays a literal.
// Constants that agree with each other in every kernel are one argument.
std::vector<std::string> name_differences(const Family& family) {
  const std::vector<Constant>& first = family.front()->constants;
  std::vector<std::string> names(first.size());
  std::map<std::pair<Role, std::vector<std::string_view>>, size_t> numbers;
  for (size_t i = 0; i < first.size(); ++i) {
    std::vector<std::string_view> values;
    for (const Pattern* member : family) values.push_back(member->constants[i].digits);
    if (std::ranges::count(values, values.front()) == std::ssize(values)) continue;
    const auto entry = numbers.emplace(std::pair(first[i].role, std::move(values)), numbers.size());
    names[i] = fmt::format("c{}", entry.first->second);
  }
  return numbers.size() <= kMostOpenConstants ? names : std::vector<std::string>(first.size());
}

void settle(const Family& family) {
  const std::vector<std::string> names = name_differences(family);
  for (const Pattern* member : family) {
    std::string declarations;
    std::set<std::string_view> declared;
    const std::string text = member->filled([&](size_t i) {
      const Constant& constant = member->constants[i];
      if (names[i].empty()) return constant.literal();
      if (declared.insert(names[i]).second)
        declarations += add_argument(*member->kernel, constant, names[i]);
      return (constant.role == Role::Addend ? " + " : "") + names[i];
    });
    member->kernel->statements = declarations + text;
  }
}

}  // namespace

std::string marked_index(int64_t value) { return marked(Role::Index, value); }
std::string marked_addend(int64_t value) { return marked(Role::Addend, value); }
std::string marked_element(int64_t value) { return marked(Role::Element, value); }

std::string marked_real(double value) {
  return std::isfinite(value) ? marked(Role::Real, value) : cxx_double(value);
}

std::string specialized(std::string text) {
  std::ranges::replace(text, kOpen, kOpenSpecialized);
  return text;
}

void settle_constants(std::span<KernelSource> kernels) {
  const std::vector<Pattern> patterns(kernels.begin(), kernels.end());
  std::map<std::string, std::map<std::string, Family>> groups;
  for (const Pattern& pattern : patterns)
    groups[pattern.without_constants()][pattern.specialization()].push_back(&pattern);
  for (const auto& [text, families] : groups) {
    Family all;
    for (const auto& [specialization, family] : families) {
      if (families.size() <= kMostSpecializations) {
        settle(family);
      } else {
        all.insert(all.end(), family.begin(), family.end());
      }
    }
    if (!all.empty()) settle(all);
  }
}

}  // namespace graphopt

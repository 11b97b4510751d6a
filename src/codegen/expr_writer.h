// Writes expressions as C++ statements, each in the outermost loop that has its operands.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/kernel_source.h"
#include "loops/loop_program.h"

namespace graphopt {

// A value that has been computed.
struct Code {
  std::string text;
  DType dtype = DType::I64;
  size_t depth = 0;     // of the innermost scope on which it depends
  bool varies = false;  // whether it is a vector, with a value for each lane
};

// The preludes' name for an element in memory, and their functions from and to that form.
const char* memory_type(DType dtype);
std::string unpacked(DType dtype, const std::string& text);
std::string packed(DType dtype, const std::string& text);

std::string indented(const std::string& text);

class ExprWriter {
 public:
  ExprWriter(const ExprWriter&) = delete;
  ExprWriter& operator=(const ExprWriter&) = delete;
  virtual ~ExprWriter() = default;

  [[nodiscard]] const KernelArguments& arguments() const { return arguments_; }
  // Closes the outermost scope.
  KernelSource finish(Shape settings);

  void open_scope() { scopes_.emplace_back(); }
  // Returns the scope's statements.
  std::string close_scope();
  [[nodiscard]] size_t depth() const { return scopes_.size() - 1; }
  // Adds lines to the innermost scope.
  void statement(const std::string& text) { scopes_.back().text += text + "\n"; }
  std::string new_name(char prefix) { return prefix + std::to_string(names_++); }

  // `name` holds the variable in the innermost scope. One that varies is its first lane's value.
  void define_variable(int id, std::string name, bool varies = false);
  // Loads from the buffer give `value` instead, until its scope closes.
  void forward(int buffer, const Code& value) { scopes_.back().forwarded[buffer] = value; }
  // Loads from the buffer are repeated in the innermost scope, since the loop writes to it.
  void mark_changing(int buffer) { changing_.push_back(buffer); }
  void set_pointer(int buffer, std::string name) { pointers_[buffer] = std::move(name); }

  Code emit(const Expr& expr);
  Code define(DType dtype, size_t depth, bool varies, const std::string& text);
  // An extent or a stride, for whose constants the kernel is specialized.
  std::string size(const Sym& value) { return specialized(spell(value, false, false)); }
  // A position. With `per_lane`, for use in a lambda that takes `lane`.
  std::string index(const Sym& value, bool per_lane = false) {
    return spell(value, per_lane, true);
  }
  std::string pointer(int buffer, DType dtype);

 protected:
  struct Dependence {
    size_t depth = 0;
    bool varies = false;
  };

  // Sizes are held in `index_type`.
  explicit ExprWriter(std::string index_type) : index_type_(std::move(index_type)), scopes_(1) {}

  [[nodiscard]] virtual std::string type_name(DType dtype, bool varies) const = 0;
  virtual Code emit_node(const ExprNode& node, const std::vector<Code>& operands) = 0;
  // How much an index grows from one lane to the next, if the code has lanes and that is constant.
  [[nodiscard]] virtual std::optional<Sym> lane_step(const Sym& /*value*/) const {
    return std::nullopt;
  }

  // Returns the name of a constant of any type.
  std::string define_as(const std::string& type, size_t depth, const std::string& text);
  void add_once(size_t depth, const std::string& line);
  Code emit_real(const ExprNode& node);
  std::string integer_argument(const Sym& value);
  [[nodiscard]] const Code* forwarded(int buffer) const;
  // The depth at which to load from the buffer, given that of the address.
  [[nodiscard]] size_t load_depth(int buffer, size_t address_depth) const;
  std::string text(const Condition& condition, bool per_lane = false);

  [[nodiscard]] Dependence dependence(const auto& symbolic) const {
    Dependence found;
    symbolic.visit([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Variable) return;
      const Code& variable = variables_.at(atom.id);
      found = {std::max(found.depth, variable.depth), found.varies || variable.varies};
    });
    return found;
  }

  std::map<int, Code> variables_;

 private:
  struct Scope {
    std::string text;
    std::unordered_map<std::string, std::string> definitions;
    std::map<int, Code> forwarded;
  };

  Code emit_draw(const ExprNode& node, const Code& key);
  // `with_offset` marks a constant term even if it is 0, since another kernel's may not be.
  std::string spell(const Sym& value, bool per_lane, bool with_offset);
  std::string spell(const AtomRef& atom, bool per_lane, bool with_offset);

  std::string index_type_;
  KernelArguments arguments_;
  std::vector<Scope> scopes_;
  std::map<int, std::string> pointers_;
  std::vector<int> changing_;
  int names_ = 0;
};

}  // namespace graphopt

// Writes expressions as C++ statements, each in the outermost loop that has its operands.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/cxx_text.h"
#include "loops/loop_program.h"

namespace graphopt::cpu {

// What a kernel's source leaves open, so that one function can serve many launches.
struct KernelArguments {
  std::vector<int> buffers;
  std::vector<Sym> integers;
  std::vector<Real> reals;
};

// A value that has been computed.
struct Code {
  std::string text;
  DType dtype = DType::I64;
  size_t depth = 0;     // of the innermost scope on which it depends
  bool varies = false;  // whether it is a vector of W lanes
};

// The prelude's names for an element in memory and in a register.
const char* memory_type(DType dtype);
const char* register_type(DType dtype);

class ExprEmitter {
 public:
  ExprEmitter() : scopes_(1) {}

  [[nodiscard]] const KernelArguments& arguments() const { return arguments_; }

  void open_scope() { scopes_.emplace_back(); }
  // Returns the scope's statements.
  std::string close_scope();
  [[nodiscard]] size_t depth() const { return scopes_.size() - 1; }
  // Adds lines to the innermost scope.
  void statement(const std::string& text) { scopes_.back().text += text + "\n"; }
  std::string new_name(char prefix) { return prefix + std::to_string(names_++); }

  // `name` holds the variable in the innermost scope. One that varies is its first lane's value,
  // and that scope also has `lanes`.
  void define_variable(int id, std::string name, bool varies = false);
  // Loads from the buffer give `value` instead, until its scope closes.
  void forward(int buffer, const Code& value) { scopes_.back().forwarded[buffer] = value; }
  // Loads from the buffer are repeated in the innermost scope, since the loop writes to it.
  void mark_changing(int buffer) { changing_.push_back(buffer); }
  void set_pointer(int buffer, std::string name) { pointers_[buffer] = std::move(name); }

  Code emit(const Expr& expr);
  void store(const Expr& target, const Code& value);
  Code apply(Primitive primitive, std::vector<Code> operands, DType dtype);
  Code convert(const Code& value, DType dtype);
  Code as_vector(const Code& value);
  Code define(DType dtype, size_t depth, bool varies, const std::string& text);
  std::string text(const Sym& value);
  std::string pointer(int buffer, DType dtype);

 private:
  struct Scope {
    std::string text;
    std::unordered_map<std::string, std::string> definitions;
    std::map<int, Code> forwarded;
  };
  struct Dependence {
    size_t depth = 0;
    bool varies = false;
  };

  Code emit_node(const ExprNode& node, const std::vector<Code>& operands);
  Code emit_integer(const Sym& value);
  Code emit_condition(const Condition& condition);
  Code emit_load(const ExprNode& node);
  Code emit_bind(const ExprNode& node, const Code& value, const Code& size);
  Code emit_random(const ExprNode& node);
  void fail_where(const Code& is_wrong, const Condition& guard,
                  const std::function<std::string(const Code&)>& fault);

  [[nodiscard]] Dependence dependence(const auto& symbolic) const;
  // How far `value` moves from lane to lane, if that is the same for all.
  [[nodiscard]] std::optional<Sym> lane_step(const Sym& value) const;
  // With `per_lane`, for use in a lambda that takes `lane`.
  AtomNamer namer(bool per_lane);

  KernelArguments arguments_;
  std::vector<Scope> scopes_;
  std::map<int, Code> variables_;
  std::map<int, std::string> pointers_;
  std::vector<int> changing_;
  int names_ = 0;
};

}  // namespace graphopt::cpu

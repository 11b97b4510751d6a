#include "rules/language/native_parser.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "rules/language/blocks.h"
#include "rules/language/calls.h"
#include "rules/language/declared_ops.h"
#include "rules/language/evaluator.h"
#include "support/elf.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// What a `native` block asks of a call, and builds for it.
struct Clauses {
  std::vector<std::string> parameters;  // the first of the variables
  ShapeCase shapes;
  std::vector<DType> dtypes;
  bool reads_strides = false;
  ExprRef kernel;
  std::vector<std::string> row_major_writes;  // These cannot be copied into a layout.

  [[nodiscard]] Bindings bind(const Call& call) const {
    Bindings bindings(shapes.variables.size());
    for (size_t i = 0; i < parameters.size(); ++i) bindings[i] = call.arg(parameters[i]);
    return bindings;
  }

  [[nodiscard]] std::string object_to_operand(const TensorType& type) const {
    if (!dtypes.empty() && std::ranges::count(dtypes, type.dtype) == 0)
      return fmt::format("an operand is {}, but must be {}", type.dtype, fmt::join(dtypes, " or "));
    // Inside a library, only a dense tensor is sure to have the strides that the graph gives it.
    if (reads_strides && !is_dense(type))
      return fmt::format("its conditions read strides, and {} has gaps or overlaps", type);
    return "";
  }

  [[nodiscard]] std::string object_to(const Call& call) const {
    std::string objection;
    for (const Arg& arg : call.args()) {
      arg.for_each_value([&](const Value* operand) {
        if (objection.empty()) objection = object_to_operand(operand->type());
      });
    }
    for (const std::string& name : row_major_writes) {
      call.arg(name).for_each_value([&](const Value* written) {
        if (!is_dense(written->type(), row_major(written->type().rank())))
          objection = fmt::format("{} is {}, but must be contiguous", name, written->type());
      });
    }
    if (!objection.empty()) return objection;
    Bindings bindings = bind(call);
    Evaluator evaluator(bindings);
    if (auto misfit = fit_operands(shapes, bindings, evaluator)) return *std::move(misfit);
    for (const auto& [condition, what] : evaluator.needs()) {
      if (!condition.example()) return "it needs " + what;
      call.require(condition, what);
    }
    return "";
  }

  [[nodiscard]] std::vector<Value*> build(Builder& builder, const Call& call) const {
    Bindings bindings = bind(call);
    Evaluator evaluator(bindings, &builder);
    // The call fits already. This gives the sizes their names.
    fit_operands(shapes, bindings, evaluator);
    const Arg built = evaluator.evaluate(*kernel);
    for (const auto& [condition, what] : evaluator.needs()) call.require(condition, what);
    std::vector<Value*> results;
    for (const Arg& result : built.is<Arg::List>() ? built.as<Arg::List>() : Arg::List{built}) {
      if (!result.is_none() && !result.is<Value*>())
        fail("{}: a kernel gives tensors, and this is {}", kernel->location, result);
      results.push_back(result.is_none() ? nullptr : result.as<Value*>());
    }
    return results;
  }
};

bool reads_strides(const ShapeCase& shapes) {
  bool found = std::ranges::any_of(
      shapes.operands, [](const Annotation& operand) { return operand.type.strides != nullptr; });
  for (const ExprRef& condition : shapes.conditions) {
    condition->visit([&](const Expr& expr) {
      found = found || (expr.kind == Expr::Kind::Property && expr.name == "stride");
    });
  }
  return found;
}

class NativeParser {
 public:
  NativeParser(Lexer& lexer, const Functions& functions, OpTable& ops, std::string op)
      : lexer_(lexer), reader_(lexer, functions), ops_(ops), native_{.op = std::move(op)} {}

  NativeOp run(const Token& head) {
    const auto continues_with = [&](const char* text) {
      return lexer_.at(text) && !lexer_.peek().starts_line;
    };
    if (!continues_with("(") && !continues_with(":")) return std::move(native_);
    declare_parameters(head);
    if (lexer_.accept("(")) lexer_.list_until(")", [&] { annotation(); });
    return block(head);
  }

  NativeOp run_for_op(const Op& op) {
    const Token head = lexer_.take();
    overloads_ = {&op};
    declare_parameters(head);
    function();
    return block(head);
  }

 private:
  NativeOp block(const Token& head) {
    if (lexer_.accept(":")) {
      for (end_line(lexer_); is_inside(lexer_, head); end_line(lexer_)) statement();
    }
    if (function_) complete_function(head);
    if (!function_ && !(prepare_.empty() && device_.empty()))
      lexer_.fail_at(head, "'prepare' and 'device' need a 'kernel NAME from \"FILE\"'");
    clauses_.shapes.variables = reader_.variables();
    clauses_.reads_strides = reads_strides(clauses_.shapes);
    const auto clauses = std::make_shared<const Clauses>(std::move(clauses_));
    native_.objection = std::bind_front(&Clauses::object_to, clauses);
    if (clauses->kernel) native_.build = std::bind_front(&Clauses::build, clauses);
    return std::move(native_);
  }

  void declare_parameters(const Token& head) {
    if (native_.op == "*") return;
    if (overloads_.empty()) overloads_ = ops_.overloads(native_.op);
    if (overloads_.empty()) {
      in_context([&] { return lexer_.location(head); },
                 [&] { overloads_ = {&ops_.get(native_.op)}; });
    }
    for (const Op* op : overloads_) {
      for (const Parameter& parameter : op->schema.parameters) {
        if (std::ranges::count(clauses_.parameters, parameter.name) > 0) continue;
        Token name = head;
        name.text = clauses_.parameters.emplace_back(parameter.name);
        reader_.declare(name, {.kind = parameter.type == "Tensor" ? Variable::Kind::Tensor
                                                                  : Variable::Kind::Any});
      }
    }
  }

  Token tensor_parameter() {
    Token name = take_name(lexer_, "a parameter");
    const bool is_tensor = std::ranges::any_of(overloads_, [&](const Op* op) {
      const auto index = op->schema.find(name.text);
      return index && op->schema.parameters[*index].type == "Tensor";
    });
    if (is_tensor) return name;
    std::string notes;
    for (const Op* op : overloads_) notes += "\n  note: " + op->schema.text;
    lexer_.fail_at(name,
                   fmt::format("{} has no tensor named '{}'{}", native_.op, name.text, notes));
  }

  void annotation() {
    const int slot = reader_.lookup(tensor_parameter())->slot;
    lexer_.expect(":");
    clauses_.shapes.operands.push_back({slot, reader_.type(true)});
  }

  void statement() {
    const Token keyword = lexer_.peek();
    if (lexer_.accept("where")) {
      clauses_.shapes.conditions.push_back(reader_.expression());
    } else if (lexer_.accept("dtype")) {
      for (bool more = true; more; more = lexer_.accept(",")) clauses_.dtypes.push_back(dtype());
    } else if (lexer_.accept("layout")) {
      layout();
    } else if (lexer_.accept("kernel")) {
      kernel(keyword);
    } else if (lexer_.accept("prepare")) {
      prepare_ = take_name(lexer_, "the name of a C function").text;
    } else if (lexer_.accept("device")) {
      if (!lexer_.at("cpu") && !lexer_.at("cuda")) lexer_.fail_expecting("'cpu' or 'cuda'");
      device_ = lexer_.take().text;
    } else {
      lexer_.fail_expecting("one of where, dtype, layout, kernel, prepare and device");
    }
  }

  DType dtype() {
    const auto parsed = parse_dtype(lexer_.peek().text);
    if (!parsed) lexer_.fail_expecting("a dtype, such as f32");
    lexer_.take();
    return *parsed;
  }

  void layout() {
    std::vector<Token> names = {tensor_parameter()};
    while (lexer_.accept(",")) names.push_back(tensor_parameter());
    lexer_.expect("=");
    const std::function<DimOrder(int)> order = lexer_.accept("any") ? nullptr : dim_order();
    for (const Token& name : names) {
      if (!laid_out_.insert(name.text).second)
        lexer_.fail_at(name, fmt::format("'{}' has a layout already", name.text));
      if (order) native_.layouts.emplace(name.text, order);
    }
  }

  std::function<DimOrder(int)> dim_order() {
    if (lexer_.accept("contiguous_format")) return row_major;
    if (lexer_.accept("channels_last")) return channels_last;
    const Token first = lexer_.peek();
    if (!lexer_.accept("["))
      lexer_.fail_expecting("contiguous_format, channels_last, any or a list of dims");
    std::vector<int64_t> dims;
    lexer_.list_until("]", [&] { dims.push_back(lexer_.take_integer()); });
    if (!std::ranges::is_permutation(dims, row_major(static_cast<int>(dims.size()))))
      lexer_.fail_at(first, "a layout lists each dim once, from the outermost in memory");
    return [order = DimOrder(dims.begin(), dims.end())](int) { return order; };
  }

  void kernel(const Token& keyword) {
    if (clauses_.kernel || !native_.kernel.empty() || function_)
      lexer_.fail_at(keyword, "'kernel' comes once");
    choose_overload(keyword);
    if (lexer_.peek_second().text == "from" || lexer_.at("tvm_ffi")) return function();
    if (at_bare_name()) {
      const Token name = lexer_.peek();
      native_.kernel = lexer_.take_qualified_name();
      if (ops_.find(native_.kernel) != nullptr &&
          !ops_.own().contains(canonical_op_name(native_.kernel)))
        lexer_.fail_at(name, "a built-in op is called with its arguments");
      return;
    }
    clauses_.kernel = reader_.tuple();
    check_calls({.replacements = {clauses_.kernel}}, ops_);
  }

  // [tvm_ffi] NAME from "FILE", ...
  void function() {
    function_ = {.location = lexer_.location(lexer_.peek())};
    function_->is_tvm_ffi = lexer_.peek_second().text != "from" && lexer_.accept("tvm_ffi");
    function_->symbol = (function_->is_tvm_ffi ? "__tvm_ffi_" : "") +
                        take_name(lexer_, "the name of a C function, or 'registered'").text;
    lexer_.expect("from");
    for (bool more = true; more; more = lexer_.accept(",")) {
      const Token token = lexer_.peek();
      const std::filesystem::path file =
          std::filesystem::path(lexer_.file()).parent_path() /
          lexer_.take(Token::Kind::String, "a file's name in quotes");
      if (std::error_code ignored; !is_regular_file(file, ignored))
        lexer_.fail_at(token, fmt::format("there is no file {}", file.string()));
      function_->files.push_back(canonical(absolute(file).parent_path()) /
                                 name_at_run_time(file, token));
      if (file.extension() == ".cu") function_->device = "cuda";
    }
  }

  [[nodiscard]] std::filesystem::path name_at_run_time(const std::filesystem::path& file,
                                                       const Token& token) const {
    if (!elf::is_named_as_shared(file)) return file.filename();
    std::string name =
        in_context([&] { return file.string(); }, [&] { return elf::soname(read_file(file)); });
    if (name.empty()) return file.filename();
    if (std::error_code ignored; !equivalent(file, file.parent_path() / name, ignored)) {
      lexer_.fail_at(token,
                     fmt::format("{} would be loaded as {}, which is its soname\n  help: put "
                                 "a link of that name beside it",
                                 file.string(), name));
    }
    return name;
  }

  // A C function may take its operands to be row-major, unless the block says otherwise.
  void complete_function(const Token& head) {
    if (function_->is_tvm_ffi && !prepare_.empty())
      lexer_.fail_at(head, "a TVM-FFI function has no 'prepare'");
    function_->prepare = prepare_;
    if (!device_.empty()) function_->device = device_;
    const Op* op = overloads_.size() == 1 ? overloads_[0] : ops_.find(native_.op);
    if (op->traits.view)
      lexer_.fail_at(head, "a view shares its operand's memory, so it can have no kernel");
    for (const Parameter& parameter : op->schema.parameters) {
      if (parameter.type != "Tensor" || laid_out_.contains(parameter.name)) continue;
      if (parameter.is_written) {
        clauses_.row_major_writes.push_back(parameter.name);
      } else {
        native_.layouts.emplace(parameter.name, row_major);
      }
    }
    native_.function = std::make_shared<const NativeFunction>(*std::move(function_));
  }

  // Overloads take different arguments, so a kernel serves only one.
  void choose_overload(const Token& keyword) {
    if (const Op* op = overloads_.size() == 1 ? overloads_[0] : ops_.find(native_.op)) {
      native_.op = op->name();
      return;
    }
    const auto all = overloads_ | std::views::transform(&Op::name);
    lexer_.fail_at(keyword, fmt::format("a kernel serves one overload, so name one of [{}]",
                                        fmt::join(all, ", ")));
  }

  // Whether the rest of the line is only "acme::upsample".
  [[nodiscard]] bool at_bare_name() const {
    Lexer ahead = lexer_;
    if (ahead.peek().kind != Token::Kind::Name || ahead.peek_second().text != "::") return false;
    ahead.take_qualified_name();
    return ahead.at_end() || ahead.peek().starts_line;
  }

  Lexer& lexer_;
  ExpressionReader reader_;
  OpTable& ops_;
  std::vector<const Op*> overloads_;
  NativeOp native_;
  Clauses clauses_;
  std::set<std::string> laid_out_;
  std::optional<NativeFunction> function_;
  std::string prepare_, device_;
};

}  // namespace

NativeOp parse_native(Lexer& lexer, const Functions& functions, OpTable& ops, std::string op,
                      const Token& head) {
  return NativeParser(lexer, functions, ops, std::move(op)).run(head);
}

NativeOp parse_kernel(Lexer& lexer, const Functions& functions, OpTable& ops, const Op& op) {
  return NativeParser(lexer, functions, ops, op.name()).run_for_op(op);
}

}  // namespace graphopt::rules

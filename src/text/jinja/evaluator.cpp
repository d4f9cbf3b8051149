#include <algorithm>
#include <deque>
#include <map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"

namespace nybble::jinja {
namespace {

// The variables of the template, of one turn of a loop, or of one call of a macro.
struct Scope : std::enable_shared_from_this<Scope> {
  explicit Scope(std::shared_ptr<Scope> outer) : parent(std::move(outer)) {}
  std::shared_ptr<Scope> child() { return std::make_shared<Scope>(shared_from_this()); }

  std::shared_ptr<Scope> parent;
  std::map<std::string, Value, std::less<>> variables;
};

class Namespace : public Object {
 public:
  explicit Namespace(Entries entries) : entries_(std::move(entries)) { update_charge(); }

  const char* type_name() const override { return "a namespace"; }
  std::optional<Value> attribute(const Value& name) override {
    for (const auto& [key, value] : entries_) {
      if (key == name) return value;
    }
    return std::nullopt;
  }
  void set_attribute(const Value& name, const Value& value) override {
    set_entry(entries_, name, value);
    update_charge();
  }

 private:
  void update_charge() { charge_.resize(sizeof(*this) + entries_.size() * sizeof(entries_[0])); }

  Entries entries_;
  MemoryCharge charge_{0};
};

// The `loop` variable. Items are filtered only as far ahead as the body asks, because the body may
// change what the filter reads.
class Loop : public Object {
 public:
  using Filter = std::function<bool(const Value&)>;

  Loop(Value list, Filter filter) : list_(std::move(list)), filter_(std::move(filter)) {}

  std::optional<Value> next() {
    if (!has_at_least(index_ + 1)) return std::nullopt;
    return item(index_++);
  }

  // Drops the filter, which refers to the evaluator's stack.
  void finish() { filter_ = nullptr; }

  const char* type_name() const override { return "a loop"; }
  std::optional<Value> attribute(const Value& name) override {
    const std::string& key = name.text();
    if (key == "index") return index_;
    if (key == "index0") return index_ - 1;
    if (key == "first") return index_ == 1;
    if (key == "last") return !has_at_least(index_ + 1);
    if (key == "length") return length();
    if (key == "revindex") return length() - index_ + 1;
    if (key == "revindex0") return length() - index_;
    if (key == "previtem" && index_ > 1) return item(index_ - 2);
    if (key == "nextitem" && has_at_least(index_ + 1)) return item(index_);
    if (key == "depth") return 1;
    if (key == "depth0") return 0;
    if (key != "cycle") return std::nullopt;
    return Value::function([turn = index_ - 1](const Arguments& choices) {
      if (choices.positional.empty()) fail("loop.cycle needs values to cycle through");
      return choices.positional[turn % choices.positional.size()];
    });
  }

 private:
  bool has_at_least(size_t count) {
    const Items& items = list_.items();
    while (kept_.size() < count && examined_ < items.size() && filter_) {
      const size_t candidate = examined_++;
      if (filter_(items[candidate])) kept_.push_back(candidate);
    }
    return kept_.size() >= count;
  }

  size_t length() {
    has_at_least(SIZE_MAX);
    return kept_.size();
  }

  const Value& item(size_t index) const { return list_.items()[kept_[index]]; }

  Value list_;
  Filter filter_;
  size_t examined_ = 0;
  std::vector<uint32_t> kept_;  // indices into list_
  size_t index_ = 0;            // of the current item, from 1
};

class Output {
 public:
  void write(const Value& value) {
    append(text_, to_string_value(value).marked());
    charge_.resize(text_.memory_bytes());
  }
  MarkedText take() { return std::move(text_); }

 private:
  MarkedText text_;
  MemoryCharge charge_{0};
};

void add_argument(Arguments& arguments, const std::string& keyword, const Value& value) {
  if (keyword.empty()) {
    arguments.positional.push_back(value);
  } else if (keyword == "*") {
    for (const Value& item : value.iterate()) arguments.positional.push_back(item);
    check_item_count(arguments.positional.size());
  } else if (keyword == "**") {
    for (const auto& [name, item] : value.entries())
      arguments.named.emplace_back(name.text(), item);
    check_item_count(arguments.named.size());
  } else {
    arguments.named.emplace_back(keyword, value);
  }
}

enum class Flow { kNext, kBreak, kContinue };

class Evaluator {
 public:
  explicit Evaluator(int& line) : line_(line) {}

  Flow run(const Block& statements, Scope& scope, Output& output) {
    const DepthGuard guard(depth_, kMaxEvaluationDepth);
    Budget::spend_steps(1 + statements.size());
    for (const Statement& statement : statements) {
      line_ = statement.line;
      if (const Flow flow = run(statement, scope, output); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

 private:
  Flow run(const Statement& statement, Scope& scope, Output& output) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::kPrint:
        output.write(evaluate(statement.value, scope));
        break;
      case Kind::kIf:
        return run_if(statement, scope, output);
      case Kind::kFor:
        return run_for(statement, scope, output);
      case Kind::kSet:
        assign(statement.target, evaluate(statement.value, scope), scope);
        break;
      case Kind::kSetBlock:
      case Kind::kFilterBlock:
        return run_captured(statement, scope, output);
      case Kind::kWith:
        return run_with(statement, scope, output);
      case Kind::kMacro:
        assign(statement.target, make_macro(statement, scope), scope);
        break;
      case Kind::kCallBlock:
        output.write(call(statement.value, scope, make_macro(statement, scope)));
        break;
      case Kind::kBreak:
        return Flow::kBreak;
      case Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow run_if(const Statement& statement, Scope& scope, Output& output) {
    for (const Branch& branch : statement.branches) {
      line_ = branch.line;
      if (evaluate(branch.condition, scope).is_true()) return run(branch.body, scope, output);
    }
    return Flow::kNext;
  }

  Flow run_for(const Statement& statement, Scope& scope, Output& output) {
    const auto scope_with = [&](const Value& item) {
      std::shared_ptr<Scope> inner = scope.child();
      assign(statement.target, item, *inner);
      return inner;
    };
    const Value list = evaluate(statement.value, scope).iterate();
    const auto loop = std::make_shared<Loop>(list, [&](const Value& item) {
      return !statement.condition || evaluate(*statement.condition, *scope_with(item)).is_true();
    });
    bool completed_a_turn = false;  // In Jinja, `else` runs unless a turn reaches its end.
    while (const std::optional<Value> item = loop->next()) {
      const std::shared_ptr<Scope> inner = scope_with(*item);
      inner->variables["loop"] = Value::object(loop, list);
      const Flow flow = run(statement.body, *inner, output);
      if (flow == Flow::kBreak) break;
      completed_a_turn |= flow == Flow::kNext;
    }
    loop->finish();
    return completed_a_turn ? Flow::kNext : run(statement.otherwise, *scope.child(), output);
  }

  Flow run_captured(const Statement& statement, Scope& scope, Output& output) {
    const std::shared_ptr<Scope> inner = scope.child();
    Output captured;
    if (const Flow flow = run(statement.body, *inner, captured); flow != Flow::kNext) return flow;
    inner->variables[kBlockText] = captured.take();
    const Value result = evaluate(statement.value, *inner);
    if (statement.kind == Statement::Kind::kSetBlock) {
      assign(statement.target, result, scope);
    } else {
      output.write(result);
    }
    return Flow::kNext;
  }

  Flow run_with(const Statement& statement, Scope& scope, Output& output) {
    const std::shared_ptr<Scope> inner = scope.child();
    for (const Assignment& assignment : statement.assignments) {
      assign(assignment.target, evaluate(assignment.value, scope), *inner);
    }
    return run(statement.body, *inner, output);
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::kVariable) {
      scope.variables[target.value.text()] = value;
    } else if (target.kind == Expression::Kind::kAttribute) {
      evaluate(target.operands[0], scope).object().set_attribute(target.value, value);
    } else {
      const Items items = value.iterate();
      if (items.size() != target.operands.size()) {
        fail("cannot unpack {} values into {} names", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  // The scope holds the macro, so the macro must not keep the scope alive.
  Value make_macro(const Statement& macro, Scope& scope) {
    return Value::function([this, &macro, home = scope.weak_from_this()](const Arguments& given) {
      const std::shared_ptr<Scope> outer = home.lock();
      if (!outer) fail("the macro '{}' is called outside its block", macro.target.value.text());
      const std::shared_ptr<Scope> inner = outer->child();
      bind_arguments(macro, given, *inner);
      const int calling_line = line_;
      Output output;
      run(macro.body, *inner, output);
      line_ = calling_line;
      return Value(output.take());
    });
  }

  void bind_arguments(const Statement& macro, const Arguments& given, Scope& scope) {
    const std::vector<Parameter>& parameters = macro.parameters;
    const std::string& macro_name = macro.target.value.text();
    Entries extra_named;
    for (const auto& argument : given.named) {
      const auto has_name = [&](const Parameter& p) { return p.name == argument.first; };
      const size_t position =
          std::find_if(parameters.begin(), parameters.end(), has_name) - parameters.begin();
      if (argument.first == "caller") {
        scope.variables["caller"] = argument.second;
      } else if (position == parameters.size() || position < given.positional.size()) {
        if (!macro.uses_kwargs) fail("'{}' cannot take '{}' here", macro_name, argument.first);
        extra_named.emplace_back(argument.first, argument.second);
      }
    }
    if (macro.uses_kwargs) scope.variables["kwargs"] = std::move(extra_named);
    if (macro.uses_varargs) {
      scope.variables["varargs"] = {given.after(parameters.size()).positional, Type::kTuple};
    } else if (given.positional.size() > parameters.size()) {
      fail("'{}' takes at most {} arguments", macro_name, parameters.size());
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      const Value* value = given.find(i, parameter.name);
      scope.variables[parameter.name] = value != nullptr     ? *value
                                        : parameter.fallback ? evaluate(*parameter.fallback, scope)
                                                             : Value::undefined(parameter.name);
    }
  }

  Value look_up(const Value& name, const Scope& innermost) {
    const std::string& key = name.text();
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent.get()) {
      const auto found = scope->variables.find(key);
      if (found != scope->variables.end()) return found->second;
    }
    if (key != "namespace") return find_global(key).value_or(Value::undefined(name));
    return Value::function([this](const Arguments& arguments) {
      Namespace& created = namespaces_.emplace_back(to_entries(arguments));
      return Value::object({std::shared_ptr<Object>(), &created}, Value());
    });
  }

  Value evaluate(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    const DepthGuard guard(depth_, kMaxEvaluationDepth);
    Budget::spend_steps(1);
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::kLiteral:
        return expression.value;
      case Kind::kVariable:
        return look_up(expression.value, scope);
      case Kind::kBlockText:
        return scope.variables.at(kBlockText);
      case Kind::kCall:
        return call(expression, scope, std::nullopt);
      case Kind::kFilter:
      case Kind::kTest:
        return apply_builtin(expression, scope);
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = operand(0);
        return left.is_true() == (expression.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kComparison:
        return compare(expression, scope);
      case Kind::kConditional:
        return operand(operand(0).is_true() ? 1 : 2);
      default:
        return combine(expression, evaluate_all(expression.operands, scope));
    }
  }

  Items evaluate_all(const std::vector<Expression>& expressions, Scope& scope) {
    Items values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression, scope));
    return values;
  }

  // The kinds of expression that need all of their operands and nothing else.
  static Value combine(const Expression& expression, Items operands) {
    using Kind = Expression::Kind;
    switch (expression.kind) {
      case Kind::kAttribute:
        return get_attribute(operands[0], expression.value);
      case Kind::kItem:
        return get_item(operands[0], operands[1]);
      case Kind::kSlice:
        return get_slice(operands[0], operands[1], operands[2], operands[3]);
      case Kind::kNot:
        return !operands[0].is_true();
      case Kind::kNegate:
        return negate(operands[0]);
      case Kind::kBinary:
        return expression.operators[0](operands[0], operands[1]);
      case Kind::kDict: {
        Entries entries;
        for (size_t i = 0; i < operands.size(); i += 2) {
          set_entry(entries, operands[i], operands[i + 1]);
        }
        return entries;
      }
      default:
        return {std::move(operands), expression.kind == Kind::kTuple ? Type::kTuple : Type::kList};
    }
  }

  Value compare(const Expression& chain, Scope& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = evaluate(chain.operands[i + 1], scope);
      if (!chain.operators[i](left, right).is_true()) return false;
      left = std::move(right);
    }
    return true;
  }

  // The operands after the first.
  Arguments arguments_of(const Expression& call, Scope& scope) {
    Arguments arguments;
    for (size_t i = 0; i < call.keywords.size(); ++i) {
      add_argument(arguments, call.keywords[i], evaluate(call.operands[i + 1], scope));
    }
    return arguments;
  }

  Value call(const Expression& expression, Scope& scope, const std::optional<Value>& caller) {
    const Value function = evaluate(expression.operands[0], scope);
    Arguments arguments = arguments_of(expression, scope);
    if (caller) arguments.named.emplace_back("caller", *caller);
    return function.object().call(arguments);
  }

  Value apply_builtin(const Expression& expression, Scope& scope) {
    const Value subject = evaluate(expression.operands[0], scope);
    const Arguments arguments = arguments_of(expression, scope);
    const std::string& name = expression.value.text();
    if (expression.kind == Expression::Kind::kTest) return apply_test(name, subject, arguments);
    return apply_filter(name, subject, arguments);
  }

  static constexpr const char* kBlockText = "(block)";  // a name that no template can spell

  int& line_;
  int depth_ = 0;
  // Namespaces can refer to each other in cycles, so values only point at them.
  std::deque<Namespace> namespaces_;
};

}  // namespace

MarkedText render(const Block& statements, const Entries& variables, int& line) {
  const Budget budget;
  Evaluator evaluator(line);
  const auto scope = std::make_shared<Scope>(nullptr);
  for (const auto& [name, value] : variables) scope->variables[name.text()] = value;
  Output output;
  evaluator.run(statements, *scope, output);
  return output.take();
}

}  // namespace nybble::jinja

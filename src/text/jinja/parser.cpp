#include <algorithm>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/syntax.h"

namespace nybble::jinja {
namespace {

using Kind = Expression::Kind;
using StatementKind = Statement::Kind;

void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxExpressionHeight) {
    fail("an expression is deeper than {} levels", kMaxExpressionHeight);
  }
  parent.operands.push_back(std::move(operand));
}

template <class... Operands>
Expression node(Kind kind, Operands... operands) {
  Expression result{.kind = kind};
  (add_operand(result, std::move(operands)), ...);
  return result;
}

Expression literal(Value value) { return {.kind = Kind::kLiteral, .value = std::move(value)}; }

Expression named(Kind kind, const std::string& name, Expression subject) {
  Expression result = node(kind, std::move(subject));
  result.value = name;
  return result;
}

Expression binary(BinaryOperator apply, Expression left, Expression right) {
  Expression result = node(Kind::kBinary, std::move(left), std::move(right));
  result.operators = {apply};
  return result;
}

Value is_not_in(const Value& item, const Value& container) { return !contains(container, item); }

// Reads lexemes in order, and the expressions that they form.
class ExpressionParser {
 public:
  // `line` follows the work, so that it says where an Error arose.
  ExpressionParser(std::vector<Lexeme> lexemes, int& line)
      : lexemes_(std::move(lexemes)), line_(line) {}

  const Lexeme& peek(size_t ahead = 0) const {
    return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)];
  }

  const Lexeme& take() {
    const Lexeme& lexeme = peek();
    line_ = lexeme.line;
    ++position_;
    return lexeme;
  }

  // `spelling` is a symbol or a name.
  bool sees(std::string_view spelling, size_t ahead = 0) const {
    const Lexeme& lexeme = peek(ahead);
    return (lexeme.kind == Lexeme::Kind::kName || lexeme.kind == Lexeme::Kind::kSymbol) &&
           lexeme.spelling == spelling;
  }

  bool skip(std::string_view spelling) {
    const bool found = sees(spelling);
    if (found) take();
    return found;
  }

  void expect(std::string_view spelling) {
    if (!skip(spelling)) fail_expected(format_text("'{}'", spelling));
  }

  const std::string& take_name() {
    if (peek().kind != Lexeme::Kind::kName) fail_expected("a name");
    return take().spelling;
  }

  size_t position() const { return position_; }

  bool has_taken(std::string_view spelling, size_t since) const {
    for (size_t i = since; i < position_; ++i) {
      if (lexemes_[i].spelling == spelling) return true;
    }
    return false;
  }

  Expression expression() {
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    Expression result = disjunction();
    while (skip("if")) {
      Expression condition = disjunction();
      Expression otherwise = skip("else") ? expression() : literal({});
      result =
          node(Kind::kConditional, std::move(condition), std::move(result), std::move(otherwise));
    }
    return result;
  }

  // Several expressions with commas between them make a tuple.
  Expression tuple(bool allows_conditional = true) {
    return tuple_of(allows_conditional ? &ExpressionParser::expression
                                       : &ExpressionParser::disjunction);
  }

  Expression target() { return tuple_of(&ExpressionParser::target_item); }

  // Applies `name(arguments)` to `subject`.
  Expression filter(Expression subject) {
    Expression result = named(Kind::kFilter, take_name(), std::move(subject));
    if (skip("(")) arguments(result);
    return result;
  }

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression tuple_of(Rule rule) {
    Expression first = (this->*rule)();
    if (!sees(",")) return first;
    Expression result = node(Kind::kTuple, std::move(first));
    while (skip(",") && !sees(")") && !sees("}}") && !sees("%}")) {
      add_operand(result, (this->*rule)());
    }
    return result;
  }

  Expression target_item() {
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    if (skip("(")) {
      Expression inner = target();
      expect(")");
      return inner;
    }
    Expression variable{.kind = Kind::kVariable, .value = take_name()};
    if (skip(".")) return named(Kind::kAttribute, take_name(), std::move(variable));
    return variable;
  }

  Expression disjunction() {
    Expression result = conjunction();
    while (skip("or")) result = node(Kind::kOr, std::move(result), conjunction());
    return result;
  }

  Expression conjunction() {
    Expression result = negation();
    while (skip("and")) result = node(Kind::kAnd, std::move(result), negation());
    return result;
  }

  Expression negation() {
    if (!skip("not")) return comparison();
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    return node(Kind::kNot, negation());
  }

  Expression comparison() {
    Expression chain = node(Kind::kComparison, arithmetic(0));
    while (true) {
      if (sees("not") && sees("in", 1)) {
        take();
        take();
        chain.operators.push_back(is_not_in);
      } else if (sees("==") || sees("!=") || sees("<") || sees("<=") || sees(">") || sees(">=") ||
                 sees("in")) {
        chain.operators.push_back(find_operator(take().spelling));
      } else {
        return std::move(chain.operators.empty() ? chain.operands[0] : chain);
      }
      add_operand(chain, arithmetic(0));
    }
  }

  // All of these group from the left in Jinja, ** included.
  Expression arithmetic(size_t level) {
    static const std::vector<std::vector<std::string_view>> levels = {
        {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == levels.size()) return filtered(unary());
    Expression result = arithmetic(level + 1);
    while (std::any_of(levels[level].begin(), levels[level].end(),
                       [&](std::string_view symbol) { return sees(symbol); })) {
      const BinaryOperator apply = find_operator(take().spelling);
      result = binary(apply, std::move(result), arithmetic(level + 1));
    }
    return result;
  }

  Expression unary() {
    if (!sees("-") && !sees("+")) return postfixed(primary());
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    const bool is_plus = take().spelling == "+";
    Expression negated = node(Kind::kNegate, unary());
    if (is_plus) return node(Kind::kNegate, std::move(negated));
    return negated;
  }

  Expression filtered(Expression subject) {
    while (true) {
      if (skip("|")) {
        subject = filter(std::move(subject));
      } else if (skip("is")) {
        subject = test(std::move(subject));
      } else {
        return subject;
      }
    }
  }

  Expression test(Expression subject) {
    const bool negated = skip("not");
    Expression result = named(Kind::kTest, take_name(), std::move(subject));
    const bool sees_operand = peek().kind == Lexeme::Kind::kLiteral || sees("[") || sees("{") ||
                              peek().kind == Lexeme::Kind::kName;
    if (skip("(")) {
      arguments(result);
    } else if (sees_operand && !sees("else") && !sees("or") && !sees("and")) {
      result.keywords.emplace_back();
      add_operand(result, postfixed(primary()));  // as in `n is divisibleby 3`
    }
    if (negated) return node(Kind::kNot, std::move(result));
    return result;
  }

  Expression postfixed(Expression subject) {
    while (true) {
      if (skip(".")) {
        subject = peek().value.is_integral()
                      ? node(Kind::kItem, std::move(subject), literal(take().value))
                      : named(Kind::kAttribute, take_name(), std::move(subject));
      } else if (skip("[")) {
        subject = subscript(std::move(subject));
        expect("]");
      } else if (skip("(")) {
        subject = node(Kind::kCall, std::move(subject));
        arguments(subject);
      } else {
        return subject;
      }
    }
  }

  Expression subscript(Expression subject) {
    const auto bound = [&] {
      return sees(":") || sees("]") ? literal(Value::none()) : expression();
    };
    Expression start = sees(":") ? bound() : expression();
    if (!skip(":")) return node(Kind::kItem, std::move(subject), std::move(start));
    Expression stop = bound();
    Expression step = skip(":") ? bound() : literal(Value::none());
    return node(Kind::kSlice, std::move(subject), std::move(start), std::move(stop),
                std::move(step));
  }

  Expression primary() {
    if (skip("true") || skip("True")) return literal(true);
    if (skip("false") || skip("False")) return literal(false);
    if (skip("none") || skip("None")) return literal(Value::none());
    if (peek().kind == Lexeme::Kind::kName) return {.kind = Kind::kVariable, .value = take_name()};
    if (skip("[")) return collection(Kind::kList, "]");
    if (skip("{")) return collection(Kind::kDict, "}");
    if (skip("(")) {
      Expression inner = sees(")") ? node(Kind::kTuple) : tuple();
      expect(")");
      return inner;
    }
    if (peek().kind != Lexeme::Kind::kLiteral) fail_expected("an expression");
    if (!peek().value.is_string()) return literal(take().value);
    std::string text;  // Strings side by side are one string.
    while (peek().value.is_string()) text += take().value.text();
    return literal(Value::trusted(std::move(text)));
  }

  Expression collection(Kind kind, std::string_view closer) {
    Expression result = node(kind);
    while (!sees(closer)) {
      add_operand(result, expression());
      if (kind == Kind::kDict) {
        expect(":");
        add_operand(result, expression());
      }
      if (!skip(",")) break;
    }
    expect(closer);
    return result;
  }

  // Reads up to and including the closing bracket.
  void arguments(Expression& call) {
    while (!sees(")")) {
      std::string keyword;
      if (sees("*") || sees("**")) {
        keyword = take().spelling;
      } else if (sees("=", 1)) {
        keyword = take_name();
        take();
      } else if (!call.keywords.empty() && !call.keywords.back().empty()) {
        fail("an argument without a name follows the argument '{}'", call.keywords.back());
      }
      call.keywords.push_back(std::move(keyword));
      add_operand(call, expression());
      if (!skip(",")) break;
    }
    expect(")");
  }

  [[noreturn]] void fail_expected(std::string_view wanted) const {
    line_ = peek().line;
    fail("expected {}, but found '{}'", wanted, peek().spelling);
  }

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
};

class Parser {
 public:
  Parser(std::string_view source, int& line) : in_(lex(source, line), line) {}

  // Reads statements up to the name of a tag in `ends`, or to the end when there are none.
  Block block(std::initializer_list<std::string_view> ends) {
    const DepthGuard guard(depth_, kMaxSyntaxDepth);
    Block statements;
    while (in_.peek().kind != Lexeme::Kind::kEnd) {
      const Lexeme& first = in_.take();
      Statement statement{.line = first.line};
      if (first.kind == Lexeme::Kind::kText) {
        statement.value.value = first.value;
      } else if (first.spelling == "{{") {
        statement.value = in_.tuple();
        in_.expect("}}");
      } else if (std::any_of(ends.begin(), ends.end(), [&](auto end) { return in_.sees(end); })) {
        return statements;
      } else {
        tag(statement);
        in_.expect("%}");
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() != 0) fail("the template ends before '{}'", *std::prev(ends.end()));
    return statements;
  }

 private:
  // The rest of an opening tag and the statements after it.
  Block body(std::initializer_list<std::string_view> ends) {
    in_.skip(":");
    in_.expect("%}");
    return block(ends);
  }

  Block body_through(std::string_view end, bool in_loop) {
    std::swap(in_loop_, in_loop);
    Block statements = body({end});
    in_.take();
    in_loop_ = in_loop;
    return statements;
  }

  void tag(Statement& statement) {
    const std::string& name = in_.take_name();
    if (name == "if") return if_tag(statement);
    if (name == "for") return for_tag(statement);
    if (name == "set") return set_tag(statement);
    if (name == "filter") return filter_tag(statement);
    if (name == "with") return with_tag(statement);
    if (name == "macro") return macro_tag(statement);
    if (name == "call") return call_tag(statement);
    if (name == "generation") {  // It marks the assistant's text for training, and prints it.
      statement.kind = StatementKind::kWith;
      statement.body = body_through("endgeneration", false);
    } else if (name == "break" || name == "continue") {
      if (!in_loop_) fail("'{}' is outside a loop", name);
      statement.kind = name == "break" ? StatementKind::kBreak : StatementKind::kContinue;
    } else {
      fail("the tag '{}' is out of place or not supported", name);
    }
  }

  void if_tag(Statement& statement) {
    statement.kind = StatementKind::kIf;
    do {
      const int line = in_.peek().line;
      statement.branches.push_back({in_.tuple(false), body({"elif", "else", "endif"}), line});
    } while (in_.skip("elif"));
    if (in_.skip("else")) {
      statement.branches.push_back({{.value = true}, body({"endif"}), statement.line});
    }
    in_.expect("endif");
  }

  void for_tag(Statement& statement) {
    statement.kind = StatementKind::kFor;
    statement.target = in_.target();
    in_.expect("in");
    statement.value = in_.tuple(false);
    if (in_.skip("if")) statement.condition = in_.expression();
    if (in_.sees("recursive")) fail("recursive loops are not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.body = body({"else", "endfor"});
    in_loop_ = was_in_loop;
    if (in_.skip("else")) statement.otherwise = body({"endfor"});
    in_.expect("endfor");
  }

  Expression more_filters(Expression subject) {
    while (in_.skip("|")) subject = in_.filter(std::move(subject));
    return subject;
  }

  void set_tag(Statement& statement) {
    statement.target = in_.target();
    if (in_.skip("=")) {
      statement.kind = StatementKind::kSet;
      statement.value = in_.tuple();
      return;
    }
    statement.kind = StatementKind::kSetBlock;
    statement.value = more_filters({.kind = Kind::kBlockText});
    statement.body = body_through("endset", in_loop_);
  }

  void filter_tag(Statement& statement) {
    statement.kind = StatementKind::kFilterBlock;
    statement.value = more_filters(in_.filter({.kind = Kind::kBlockText}));
    statement.body = body_through("endfilter", in_loop_);
  }

  void with_tag(Statement& statement) {
    statement.kind = StatementKind::kWith;
    while (!in_.sees("%}")) {
      if (!statement.assignments.empty()) in_.expect(",");
      Expression target = in_.target();
      in_.expect("=");
      statement.assignments.push_back({std::move(target), in_.expression()});
    }
    statement.body = body_through("endwith", in_loop_);
  }

  void parameters(Statement& macro) {
    in_.expect("(");
    while (!in_.skip(")")) {
      if (!macro.parameters.empty()) in_.expect(",");
      macro.parameters.push_back({in_.take_name()});
      if (in_.skip("=")) macro.parameters.back().fallback = in_.expression();
    }
  }

  void macro_body(Statement& macro, std::string_view end) {
    const size_t start = in_.position();
    macro.body = body_through(end, false);
    macro.uses_varargs = in_.has_taken("varargs", start);
    macro.uses_kwargs = in_.has_taken("kwargs", start);
  }

  void macro_tag(Statement& statement) {
    statement.kind = StatementKind::kMacro;
    statement.target = {.kind = Kind::kVariable, .value = in_.take_name()};
    parameters(statement);
    macro_body(statement, "endmacro");
  }

  void call_tag(Statement& statement) {
    statement.kind = StatementKind::kCallBlock;
    statement.target = {.kind = Kind::kVariable, .value = "caller"};
    if (in_.sees("(")) parameters(statement);
    statement.value = in_.expression();
    if (statement.value.kind != Kind::kCall) fail("'call' needs a macro to call");
    macro_body(statement, "endcall");
  }

  ExpressionParser in_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) {
  if (source.size() > kMaxSourceBytes) {
    fail("the template has {} bytes, over the limit of {}", source.size(), kMaxSourceBytes);
  }
  return Parser(source, line).block({});
}

}  // namespace nybble::jinja

#include "text/jinja/expression_parser.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/limits.h"

namespace nybble::jinja {
namespace {

using Kind = Expression::Kind;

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

}  // namespace

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::take() {
  const Lexeme& lexeme = peek();
  line_ = lexeme.line;
  ++position_;
  return lexeme;
}

bool ExpressionParser::sees(std::string_view spelling, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::kName || lexeme.kind == Lexeme::Kind::kSymbol) &&
         lexeme.spelling == spelling;
}

bool ExpressionParser::skip(std::string_view spelling) {
  const bool found = sees(spelling);
  if (found) take();
  return found;
}

void ExpressionParser::fail_expected(std::string_view wanted) const {
  line_ = peek().line;
  fail("expected {}, but found '{}'", wanted, peek().spelling);
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!skip(spelling)) fail_expected(format_text("'{}'", spelling));
}

const std::string& ExpressionParser::take_name() {
  if (peek().kind != Lexeme::Kind::kName) fail_expected("a name");
  return take().spelling;
}

bool ExpressionParser::has_taken(std::string_view spelling, size_t since) const {
  for (size_t i = since; i < position_; ++i) {
    if (lexemes_[i].spelling == spelling) return true;
  }
  return false;
}

Expression ExpressionParser::tuple(bool allows_conditional) {
  return tuple_of(allows_conditional ? &ExpressionParser::expression
                                     : &ExpressionParser::disjunction);
}

Expression ExpressionParser::tuple_of(Rule rule) {
  Expression first = (this->*rule)();
  if (!sees(",")) return first;
  Expression result = node(Kind::kTuple, std::move(first));
  while (skip(",") && !sees(")") && !sees("}}") && !sees("%}")) {
    add_operand(result, (this->*rule)());
  }
  return result;
}

Expression ExpressionParser::target() { return tuple_of(&ExpressionParser::target_item); }

Expression ExpressionParser::target_item() {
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

Expression ExpressionParser::expression() {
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

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (skip("or")) result = node(Kind::kOr, std::move(result), conjunction());
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (skip("and")) result = node(Kind::kAnd, std::move(result), negation());
  return result;
}

Expression ExpressionParser::negation() {
  if (!skip("not")) return comparison();
  const DepthGuard guard(depth_, kMaxSyntaxDepth);
  return node(Kind::kNot, negation());
}

Expression ExpressionParser::comparison() {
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
Expression ExpressionParser::arithmetic(size_t level) {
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

Expression ExpressionParser::unary() {
  if (!sees("-") && !sees("+")) return postfixed(primary());
  const DepthGuard guard(depth_, kMaxSyntaxDepth);
  const bool is_plus = take().spelling == "+";
  Expression negated = node(Kind::kNegate, unary());
  if (is_plus) return node(Kind::kNegate, std::move(negated));
  return negated;
}

Expression ExpressionParser::filtered(Expression subject) {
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

Expression ExpressionParser::filter(Expression subject) {
  Expression result = named(Kind::kFilter, take_name(), std::move(subject));
  if (skip("(")) arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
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

Expression ExpressionParser::postfixed(Expression subject) {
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

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return sees(":") || sees("]") ? literal(Value::none()) : expression(); };
  Expression start = sees(":") ? bound() : expression();
  if (!skip(":")) return node(Kind::kItem, std::move(subject), std::move(start));
  Expression stop = bound();
  Expression step = skip(":") ? bound() : literal(Value::none());
  return node(Kind::kSlice, std::move(subject), std::move(start), std::move(stop), std::move(step));
}

// Reads up to and including the closing bracket.
void ExpressionParser::arguments(Expression& call) {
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

Expression ExpressionParser::collection(Kind kind, std::string_view closer) {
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

Expression ExpressionParser::primary() {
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

}  // namespace nybble::jinja

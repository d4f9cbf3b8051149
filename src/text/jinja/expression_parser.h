#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace nybble::jinja {

// Reads lexemes in order, and the expressions that they form.
class ExpressionParser {
 public:
  // `line` follows the work, so that it says where an Error arose.
  ExpressionParser(std::vector<Lexeme> lexemes, int& line)
      : lexemes_(std::move(lexemes)), line_(line) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& take();
  // `spelling` is a symbol or a name.
  bool sees(std::string_view spelling, size_t ahead = 0) const;
  bool skip(std::string_view spelling);
  void expect(std::string_view spelling);
  const std::string& take_name();
  size_t position() const { return position_; }
  bool has_taken(std::string_view spelling, size_t since) const;

  Expression expression();
  // Several expressions with commas between them make a tuple.
  Expression tuple(bool allows_conditional = true);
  Expression target();
  // Applies `name(arguments)` to `subject`.
  Expression filter(Expression subject);

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression tuple_of(Rule rule);
  Expression target_item();
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t level);
  Expression unary();
  Expression filtered(Expression subject);
  Expression test(Expression subject);
  Expression postfixed(Expression subject);
  Expression subscript(Expression subject);
  Expression primary();
  Expression collection(Expression::Kind kind, std::string_view closer);
  void arguments(Expression& call);
  [[noreturn]] void fail_expected(std::string_view wanted) const;

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
};

}  // namespace nybble::jinja

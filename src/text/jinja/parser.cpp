#include <algorithm>

#include "base/error.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/limits.h"

namespace nybble::jinja {
namespace {

using StatementKind = Statement::Kind;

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
    statement.value = more_filters({.kind = Expression::Kind::kBlockText});
    statement.body = body_through("endset", in_loop_);
  }

  void filter_tag(Statement& statement) {
    statement.kind = StatementKind::kFilterBlock;
    statement.value = more_filters(in_.filter({.kind = Expression::Kind::kBlockText}));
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
    statement.target = {.kind = Expression::Kind::kVariable, .value = in_.take_name()};
    parameters(statement);
    macro_body(statement, "endmacro");
  }

  void call_tag(Statement& statement) {
    statement.kind = StatementKind::kCallBlock;
    statement.target = {.kind = Expression::Kind::kVariable, .value = "caller"};
    if (in_.sees("(")) parameters(statement);
    statement.value = in_.expression();
    if (statement.value.kind != Expression::Kind::kCall) fail("'call' needs a macro to call");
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

// The lexemes and the syntax tree of a template, and the functions that make them and run it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace nybble::jinja {

struct Lexeme {
  enum class Kind {
    kText,     // between tags; in `value`
    kLiteral,  // a string or a number; in `value`
    kName,
    kSymbol,  // an operator, a bracket, or one of {{ }} {% %}
    kEnd,
  };
  Kind kind;
  std::string spelling;
  Value value;
  int line;
};

// Drops comments and applies white space control, with trim_blocks and lstrip_blocks on. The last
// lexeme is kEnd. `line` follows the work, so that it says where an Error arose.
std::vector<Lexeme> lex(std::string_view source, int& line);

struct Expression {
  enum class Kind {
    kLiteral,      // value
    kVariable,     // value: its name
    kList,         // operands: the items
    kTuple,        // likewise
    kDict,         // operands: key, value, key, value, ...
    kAttribute,    // operands: object; value: the name
    kItem,         // operands: object, key
    kSlice,        // operands: object, start, stop, step
    kCall,         // operands: function, arguments...
    kFilter,       // operands: subject, arguments...; value: the name
    kTest,         // likewise
    kNot,          // operands: one
    kNegate,       // likewise
    kAnd,          // operands: two
    kOr,           // likewise
    kBinary,       // operands: two; operators: one
    kComparison,   // a < b < c: n operands, n - 1 operators
    kConditional,  // operands: condition, then, else
    kBlockText,    // the output of the block that a filter applies to
  };

  Kind kind = Kind::kLiteral;
  Value value;
  std::vector<Expression> operands;
  std::vector<std::string> keywords;  // per argument: its name, "*", "**" or nothing
  std::vector<BinaryOperator> operators;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

struct Branch {
  Expression condition;
  Block body;
  int line;
};

struct Parameter {
  std::string name;
  std::optional<Expression> fallback;
};

// A target is a variable, a tuple of targets, or an attribute of a namespace.
struct Assignment {
  Expression target;
  Expression value;
};

struct Statement {
  enum class Kind {
    kPrint,        // value
    kIf,           // branches; `else` is one that is always true
    kFor,          // target in value if condition: body, else otherwise
    kSet,          // target = value
    kSetBlock,     // target = value, which filters the output of body
    kFilterBlock,  // prints value, which filters the output of body
    kWith,         // assignments, body
    kMacro,        // target(parameters): body
    kCallBlock,    // prints the call `value`, whose `caller(parameters)` is body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  Expression target;
  Expression value;
  std::optional<Expression> condition;
  std::vector<Branch> branches;
  std::vector<Assignment> assignments;
  std::vector<Parameter> parameters;
  bool uses_varargs = false;  // A macro takes extra arguments only if its body names them.
  bool uses_kwargs = false;
  Block body;
  Block otherwise;
};

// `source` is valid UTF-8. `line` follows the work, so that it says where an Error arose.
Block parse(std::string_view source, int& line);

// Runs a template. Of two variables with one name, the later wins.
MarkedText render(const Block& statements, const Entries& variables, int& line);

}  // namespace nybble::jinja

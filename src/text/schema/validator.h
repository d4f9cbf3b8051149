// Checks a finished value against its whole schema, with jsoncons.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/schema/document.h"

namespace nybble::schema {

// Safe to share between threads.
class Validator {
 public:
  explicit Validator(Document document);
  ~Validator();

  const Document& document() const { return document_; }

  // What is wrong with the JSON in `text`, such as "breaks the schema's uniqueItems at /tags".
  // Throws TooComplex if finding out would take over a second or so.
  std::optional<std::string> fault(std::string_view text) const;

 private:
  struct Compiled;

  Document document_;
  std::unique_ptr<const Compiled> compiled_;
};

}  // namespace nybble::schema

// What the references in a client's JSON Schema point to.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "base/json.h"

namespace nybble::schema {

// A part of the schema.
struct Place {
  const JsonTree* schema;
  std::string path;  // for errors, such as #/properties/a, or from an $id or an anchor on
};

class References {
 public:
  // `root` must outlive this.
  explicit References(const JsonTree& root);

  const JsonTree& root() const { return root_; }
  // `reference` is the value of a $ref inside the root. Nothing if it leads nowhere.
  std::optional<Place> find(const JsonTree& reference) const;

 private:
  void index(const JsonTree& part, const JsonTree* resource);

  const JsonTree& root_;
  // A resource is a schema with an $id, or the root. A reference "#..." starts from the nearest.
  std::map<const JsonTree*, const JsonTree*> resources_;  // by reference
  std::map<std::pair<const JsonTree*, std::string>, const JsonTree*> anchors_;
  std::map<std::string, const JsonTree*> ids_;  // spelled backwards, to be found by their ends
};

}  // namespace nybble::schema

#include "text/schema/references.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

namespace nybble::schema {
namespace {

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t index = 0; index < text.size(); ++index) {
    uint8_t byte = text[index];
    const char* digits = text.data() + index + 1;
    if (byte == '%' && index + 2 < text.size()) {
      index += std::from_chars(digits, digits + 2, byte, 16).ptr - digits;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

References::References(const JsonTree& root) : root_(root) { index(root, &root); }

void References::index(const JsonTree& part, const JsonTree* resource) {
  if (const auto id = part.find("$id"); id != part.end() && id->is_string()) {
    std::string name = *id;
    if (name.ends_with('#')) name.pop_back();
    if (name.starts_with('#')) {
      anchors_.try_emplace({resource, name.substr(1)}, &part);
    } else if (*id != "#") {
      ids_.try_emplace({name.rbegin(), name.rend()}, resource = &part);
    }
  }
  for (const auto& [key, value] : part.items()) {
    if (value.is_structured()) {
      index(value, resource);
    } else if (value.is_string() && (key == "$anchor" || key == "$dynamicAnchor")) {
      anchors_.try_emplace({resource, value.get<std::string>()}, &part);
    } else if (value.is_string() && key.starts_with('$')) {
      resources_[&value] = resource;
    }
  }
}

std::optional<Place> References::find(const JsonTree& reference) const {
  const auto resource = resources_.find(&reference);
  if (resource == resources_.end()) return std::nullopt;
  const auto& uri = reference.get_ref<const std::string&>();
  const size_t hash = std::min(uri.find('#'), uri.size());
  const std::string fragment = percent_decoded(uri.substr(std::min(hash + 1, uri.size())));
  const JsonTree* base = resource->second;
  if (hash > 0) {
    // A relative reference names the end of an $id.
    const std::string id(uri.rend() - static_cast<ptrdiff_t>(hash), uri.rend());
    const auto found = ids_.contains(id) ? ids_.find(id) : ids_.lower_bound(id + '/');
    if (found == ids_.end() || !(found->first + '/').starts_with(id + '/')) return std::nullopt;
    base = found->second;
  }
  const std::string path = uri.substr(0, hash) + '#' + fragment;
  if (!fragment.empty() && !fragment.starts_with('/')) {
    const auto found = anchors_.find({base, fragment});
    return found != anchors_.end() ? std::optional(Place{found->second, path}) : std::nullopt;
  }
  try {
    return Place{&base->at(JsonTree::json_pointer(fragment)), path};
  } catch (const JsonTree::exception&) {
    return std::nullopt;
  }
}

}  // namespace nybble::schema

// Reads the YAML file that --config names.
#include <yaml.h>

#include <span>

#include "base/text_file.h"
#include "options/arguments.h"

namespace nybble {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 20;
constexpr size_t kMaxValues = 100'000;  // Aliases can make many of a few lines.

std::string scalar_text(const yaml_node_t& node) {
  return {reinterpret_cast<const char*>(node.data.scalar.value), node.data.scalar.length};
}

bool is_plain(const yaml_node_t& node) {
  return node.type == YAML_SCALAR_NODE && node.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

bool is_null(const yaml_node_t& node) {
  if (!is_plain(node)) return false;
  const std::string text = scalar_text(node);
  return text.empty() || text == "~" || text == "null" || text == "Null" || text == "NULL";
}

std::span<const yaml_node_item_t> items_of(const yaml_node_t& node) {
  return {node.data.sequence.items.start, node.data.sequence.items.top};
}

std::span<const yaml_node_pair_t> pairs_of(const yaml_node_t& node) {
  return {node.data.mapping.pairs.start, node.data.mapping.pairs.top};
}

class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path), source_(read_text_file(path, kMaxBytes)) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(source_.data()),
                                 source_.size());
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() {
    yaml_document_delete(&document_);
    yaml_parser_delete(&parser_);
  }

  std::vector<Keyword> entries() {
    std::vector<Keyword> entries;
    while (const yaml_node_t* root = next_document()) {
      if (is_null(*root)) continue;
      if (!entries.empty()) reject(*root, "a second document begins; keep only one");
      if (root->type != YAML_MAPPING_NODE) reject(*root, "expected lines such as 'port: 8000'");
      for (const yaml_node_pair_t& pair : pairs_of(*root)) {
        entries.push_back(entry(node(pair.key), node(pair.value)));
      }
    }
    return entries;
  }

 private:
  const yaml_node_t* next_document() {
    yaml_document_delete(&document_);
    if (yaml_parser_load(&parser_, &document_) != 0) return yaml_document_get_root_node(&document_);
    if (parser_.error == YAML_MEMORY_ERROR) throw std::bad_alloc();
    if (parser_.error == YAML_READER_ERROR) {
      fail("{}: {} at byte {}; save it as UTF-8", path_, parser_.problem, parser_.problem_offset);
    }
    fail("{} line {} is not valid YAML: {}{}", path_, parser_.problem_mark.line + 1,
         parser_.problem, invisible_cause());
  }

  std::string_view invisible_cause() const {
    const auto has = [&](const char* text) { return source_.find(text) != std::string::npos; };
    if (has("\n\t") || has(" \t")) return "; indent with spaces, not tabs";
    return has("\u00a0") ? "; replace the file's no-break spaces with ordinary ones" : "";
  }

  const yaml_node_t& node(int index) { return *yaml_document_get_node(&document_, index); }

  [[noreturn]] void reject(const yaml_node_t& at, std::string_view complaint) const {
    fail("{} line {}: {}", path_, at.start_mark.line + 1, complaint);
  }

  std::string key_text(const yaml_node_t& key) const {
    if (key.type != YAML_SCALAR_NODE) reject(key, "a key must be a name");
    return scalar_text(key);
  }

  // A flag parses its own value, so a scalar stays as it is written, unless it is part of an
  // object.
  Keyword entry(const yaml_node_t& key, const yaml_node_t& value) {
    const std::string name = key_text(key);
    const bool as_written = value.type == YAML_SCALAR_NODE || name.find('.') == std::string::npos;
    return {name, json(value, 0, as_written), key.start_mark.line + 1};
  }

  Json json(const yaml_node_t& value, size_t depth, bool as_written) {
    if (depth > kMaxJsonDepth || ++values_ > kMaxValues) {
      reject(value, format_text("the limits are {} levels of nesting and {} values", kMaxJsonDepth,
                                kMaxValues));
    }
    if (value.type == YAML_SEQUENCE_NODE) {
      Json list = Json::array();
      for (const int item : items_of(value)) list.push(json(node(item), depth + 1, as_written));
      return list;
    }
    if (value.type == YAML_MAPPING_NODE) {
      Json object = Json::object();
      for (const yaml_node_pair_t& pair : pairs_of(value)) {
        object.set(key_text(node(pair.key)), json(node(pair.value), depth + 1, false));
      }
      return object;
    }
    if (is_null(value)) return nullptr;
    std::string scalar = scalar_text(value);
    if (as_written || !is_plain(value)) return scalar;
    const std::optional<bool> boolean = read_boolean(scalar);
    return boolean ? Json(*boolean) : guess_value(scalar);
  }

  std::string path_;
  std::string source_;
  yaml_parser_t parser_{};
  yaml_document_t document_{};
  size_t values_ = 0;
};

}  // namespace

std::vector<Keyword> read_config_file(const std::string& path) { return Reader(path).entries(); }

}  // namespace nybble

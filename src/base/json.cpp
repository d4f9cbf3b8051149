#include "base/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/json_parser.h"
#include "base/text_file.h"

namespace nybble {
namespace {

std::string describe_in_file(const JsonTree& value) {
  if (value.is_null()) return "missing";
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return non_finite_name(value.get<double>());
  }
  return abridged(value.dump(-1, ' ', /*ensure_ascii=*/true, JsonTree::error_handler_t::replace),
                  120);
}

std::string describe_in_request(const JsonTree& value) {
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  return value.is_object() ? "an object" : abridged(json_text(value));
}

// As transformers writes them. They would otherwise become null.
JsonTree with_non_finite_spelled(JsonTree value) {
  if (value.is_structured()) {
    for (JsonTree& item : value) item = with_non_finite_spelled(std::move(item));
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return {{"__float__", non_finite_name(value.get<double>())}};
  }
  return value;
}

bool holds_verbatim(const JsonTree& value) {
  return value.is_structured() ? std::any_of(value.begin(), value.end(), holds_verbatim)
                               : value.is_binary();
}

// The number that `value` is or, with `spelled`, that its string spells. Otherwise null.
JsonTree number_in(const JsonTree& value, bool spelled) {
  constexpr size_t kLongest = 40;
  const auto* text = value.get_ptr<const std::string*>();
  if (text == nullptr) return value.is_number() ? value : JsonTree();
  if (!spelled || text->size() > kLongest) return {};
  return number_in(Json::try_parse(*text).value_or(Json()).tree(), false);
}

// 5.0 counts: some writers have only one kind of number.
std::optional<int64_t> whole_number(const JsonTree& number) {
  if (number.is_number_float()) {
    const auto real = number.get<double>();
    if (!(std::abs(real) <= 0x1p53) || real != std::floor(real)) return std::nullopt;
    return static_cast<int64_t>(real);
  }
  if (!number.is_number_integer()) return std::nullopt;
  const auto whole = number.get<int64_t>();
  if (number.is_number_unsigned() && whole < 0) return std::nullopt;
  return whole;
}

}  // namespace

struct Json::Document {
  Document(JsonTree tree, std::string file) : root(std::move(tree)), source(std::move(file)) {}
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;
  // The library would first move each item to a stack, which takes longer than parsing a list of
  // ids.
  [[gnu::flatten]] ~Document() {
    auto* members = root.get_ptr<JsonTree::object_t*>();
    if (members == nullptr) return;
    for (auto& [key, value] : *members) {
      if (auto* items = value.get_ptr<JsonTree::array_t*>()) items->clear();
    }
  }

  JsonTree root;
  std::string source;  // empty unless it is a file
};

Json Json::of(JsonTree tree, std::string source) {
  Json json;
  json.document_ = std::make_shared<Document>(std::move(tree), std::move(source));
  if (!json.document_->root.is_null()) json.value_ = &json.document_->root;
  return json;
}

Json::Json(bool value) : Json(of(value)) {}
Json::Json(int64_t value) : Json(of(value)) {}
Json::Json(uint64_t value) : Json(of(value)) {}
Json::Json(double value) : Json(of(value)) {}
Json::Json(std::string_view text) : Json(of(text)) {}
Json::Json(std::initializer_list<Member> members) : Json(object()) {
  for (const Member& member : members) add(member.key, std::move(member.value));
}
Json Json::array() { return of(JsonTree::array()); }
Json Json::object() { return of(JsonTree::object()); }
Json Json::verbatim(std::string_view text) {
  return of(JsonTree::binary({text.begin(), text.end()}));
}

Json Json::parse(std::string_view text, const std::string& source) {
  if (text.size() > kMaxJsonBytes) {
    fail("{} has {} bytes; the limit is {}", source, text.size(), kMaxJsonBytes);
  }
  refuse_lfs_pointer(text, source);
  JsonTree root;
  if (const auto fault = parse_tree(text, {.what = source, .file = true}, root)) {
    fail("{} is not valid JSON ({}); mend it or download it again", source,
         fault->substr(0, fault->find("; last read")));  // What follows is raw bytes.
  }
  if (!root.is_object()) fail("{} must hold a JSON object, not {}", source, describe_in_file(root));
  return of(std::move(root), source);
}

Json Json::read_if_exists(const std::filesystem::path& file) {
  if (!exists_unless_broken(file)) return {};
  return parse(read_text_file(file, kMaxJsonBytes), file.string());
}

Json Json::parse_request(std::string_view text, std::string_view what, bool keep_digits) {
  JsonTree root;
  const ParseRules rules{.what = what, .request = true, .keep_digits = keep_digits};
  if (const auto fault = parse_tree(text, rules, root)) {
    fail("{} is not valid JSON: {}", what, abridged(*fault, 240));
  }
  if (!root.is_object()) fail("{} must be a JSON object, not {}", what, describe_in_request(root));
  return of(std::move(root));
}

std::optional<Json> Json::try_parse(std::string_view text, size_t max_depth) {
  JsonTree root;
  if (parse_tree(text, {.what = "it", .max_depth = max_depth}, root)) return std::nullopt;
  return of(std::move(root));
}

bool Json::unused() const {
  if (is_text()) return value_->get_ref<const std::string&>().empty();
  return tree().is_boolean() ? !value_->get<bool>() : tree().empty();
}

bool Json::is_object() const { return tree().is_object(); }
bool Json::is_array() const { return tree().is_array(); }
bool Json::is_text() const { return tree().is_string(); }
bool Json::operator==(const Json& other) const { return tree() == other.tree(); }
bool Json::in_file() const { return document_ != nullptr && !document_->source.empty(); }

const Json& Json::required() const {
  if (!present()) in_file() ? refuse("but is required") : reject("is required");
  return *this;
}

const Json& Json::required_object() const {
  if (!required().is_object()) must_be("an object");
  return *this;
}

Json Json::child(const JsonTree* value, std::string path) const {
  Json json;
  json.document_ = document_;
  json.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  json.path_ = std::move(path);
  return json;
}

Json Json::named(std::string path) const { return child(value_, std::move(path)); }

Json Json::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : format_text("{}.{}", path_, key);
  if (!present()) return child(nullptr, std::move(path));
  const auto member = required_object().tree().find(key);
  return child(member == value_->end() ? nullptr : &*member, std::move(path));
}

bool Json::contains(std::string_view key) const { return tree().contains(key); }

std::vector<std::pair<std::string, Json>> Json::members() const {
  std::vector<std::pair<std::string, Json>> members;
  if (!present()) return members;
  for (const auto& [key, value] : required_object().tree().get_ref<const JsonTree::object_t&>()) {
    members.emplace_back(key, child(&value, path_.empty() ? key : path_ + "." + key));
  }
  return members;
}

size_t Json::size() const {
  if (present() && !is_array()) must_be("a list");
  return tree().size();
}

Json Json::at(size_t index) const {
  return child(&tree().at(index), format_text("{}[{}]", path_, index));
}

std::vector<Json> Json::items() const {
  std::vector<Json> items(size());
  for (size_t index = 0; index < items.size(); ++index) items[index] = at(index);
  return items;
}

std::vector<int32_t> Json::token_ids(int vocab) const {
  std::vector<int32_t> ids(size());
  for (size_t index = 0; index < ids.size(); ++index) {
    const JsonTree& item = (*value_)[index];
    const auto* plain = item.get_ptr<const JsonTree::number_unsigned_t*>();
    const int64_t id = plain != nullptr ? static_cast<int64_t>(*plain)
                                        : whole_number(number_in(item, true)).value_or(-1);
    if (id < 0 || id >= vocab) at(index).must_be(format_text("a token id from 0 to {}", vocab - 1));
    ids[index] = static_cast<int32_t>(id);
  }
  return ids;
}

std::string Json::text() const {
  if (!(in_file() ? *this : required()).is_text()) must_be("a string");
  return value_->get<std::string>();
}

std::string Json::require_one_of(std::initializer_list<std::string_view> choices) const {
  if (std::ranges::count(choices, text()) == 0) must_be(alternatives(choices));
  return text();
}

int64_t Json::integer(int64_t lowest, int64_t highest) const {
  const auto whole = whole_number(number_in(tree(), !in_file()));
  if (whole && *whole >= lowest && *whole <= highest) return *whole;
  must_be(format_text("{} from {} to {}", in_file() ? "a whole number" : "an integer", lowest,
                      highest));
}

double Json::number(double lowest, double highest) const {
  const JsonTree number = number_in(tree(), !in_file());
  const double value = number.is_null() ? NAN : number.get<double>();
  if (value >= lowest && value <= highest) return value;
  must_be(format_text("a number from {} to {}", lowest, highest));
}

std::optional<std::string> Json::optional_text() const {
  return present() ? std::optional(text()) : std::nullopt;
}

std::optional<int> Json::optional_integer(int lowest, int highest) const {
  return present() ? std::optional(static_cast<int>(integer(lowest, highest))) : std::nullopt;
}

std::string Json::text_or(const std::string& fallback) const {
  return present() ? text() : fallback;
}

int Json::integer_or(int fallback, int lowest, int highest) const {
  return optional_integer(lowest, highest).value_or(fallback);
}

double Json::number_or(double fallback, double lowest, double highest) const {
  return present() ? number(lowest, highest) : fallback;
}

bool Json::boolean_or(bool fallback) const { return optional_boolean().value_or(fallback); }

std::optional<bool> Json::optional_boolean() const {
  if (!present()) return std::nullopt;
  if (value_->is_boolean()) return value_->get<bool>();
  const std::string word = is_text() && !in_file() ? text() : "";
  if (word != "true" && word != "True" && word != "false" && word != "False") {
    must_be("true or false");
  }
  return word.ends_with("rue");
}

// Moves the tree out, unless another value shares it.
JsonTree Json::take() {
  if (document_.use_count() == 1 && value_ == &document_->root) return std::move(document_->root);
  return tree();
}

JsonTree& Json::own(bool object) {
  if (present() && !(object ? is_object() : is_array())) must_be(object ? "an object" : "a list");
  if (document_.use_count() != 1 || value_ != &document_->root) {
    const JsonTree empty(object ? JsonTree::value_t::object : JsonTree::value_t::array);
    *this = of(present() ? tree() : empty, in_file() ? document_->source : "").named(path_);
  }
  return document_->root;
}

void Json::set(std::string_view key, Json value) {
  if (!contains(key)) return add(key, std::move(value));
  *own(true).find(key) = value.take();
}

Json Json::with(std::string_view key, Json value) const {
  Json changed = *this;
  changed.set(key, std::move(value));
  return changed;
}

void Json::add(std::string_view key, Json value) {
  append_member(own(true), std::string(key), value.take());
}

void Json::update(const Json& members) {
  for (auto& [key, value] : members.members()) set(key, std::move(value));
}

void Json::erase(std::string_view key) {
  if (contains(key)) own(true).erase(std::string(key));
}

void Json::push(Json value) { own(false).push_back(value.take()); }

void Json::append(std::string_view key, Json value) {
  if (!contains(key)) add(key, array());
  own(true).find(key)->push_back(value.take());
}

std::string Json::dump(int indent) const {
  return in_file() ? json_text(with_non_finite_spelled(tree()), indent) : json_text(tree(), indent);
}

const JsonTree& Json::tree() const {
  static const JsonTree null;
  return present() ? *value_ : null;
}

void Json::refuse(std::string_view complaint) const {
  fail("{}{} is {}, {}", in_file() ? document_->source + ": " : "", path_, describe_in_file(tree()),
       complaint);
}

void Json::reject(std::string_view complaint) const { reject_field(path_, complaint); }

void Json::must_be(std::string_view expected) const {
  if (in_file()) refuse(format_text("but must be {}", expected));
  reject(format_text("must be {}, not {}", expected, describe_in_request(tree())));
}

std::string json_text(const JsonTree& tree, int indent) {
  if (!holds_verbatim(tree)) {
    return tree.dump(indent, ' ', false, JsonTree::error_handler_t::replace);
  }
  if (tree.is_binary()) return {tree.get_binary().begin(), tree.get_binary().end()};
  std::string members;
  for (auto member = tree.begin(); member != tree.end(); ++member) {
    if (!members.empty()) members += ',';
    if (tree.is_object()) members += json_string(member.key()) + ':';
    members += json_text(*member);
  }
  return tree.is_object() ? '{' + members + '}' : '[' + members + ']';
}

std::string json_string(std::string_view text) { return json_text(text); }

std::string alternatives(std::initializer_list<std::string_view> choices) {
  std::string listed;
  for (const std::string_view& choice : choices) {
    if (!listed.empty()) listed += &choice + 1 == choices.end() ? " or " : ", ";
    listed += choice;
  }
  return listed;
}

}  // namespace nybble

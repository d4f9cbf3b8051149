#include "text/bpe/spec.h"

#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "text/text_files.h"

namespace nybble::bpe {
namespace {

using Json = nlohmann::json;

constexpr Token kMaxId = (1 << 22) - 1;
constexpr size_t kMaxDepth = 64;
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

Token to_id(const Json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() > kMaxId) {
    fail("the token id {} is not a whole number from 0 to {}", id.dump(), kMaxId);
  }
  return id.get<Token>();
}

// A SAX handler that builds the document, except for model.vocab and model.merges. Those hold
// nearly all of the file, and go straight into a ModelSpec.
class Reader {
 public:
  Reader(Json& document, ModelSpec& model) : document_(document), model_(model) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool binary(const Json::binary_t& /*value*/) { return false; }
  bool number_unsigned(uint64_t value) {
    if (table_ != Table::kVocabulary) return add(value);
    model_.vocabulary.emplace_back(key_, to_id(value));
    return true;
  }
  bool string(const std::string& value) {
    if (table_ == Table::kMergePair) {
      pair_.push_back(value);
    } else if (table_ == Table::kMerges) {
      add_spaced_merge(value);
    } else {
      add(value);
    }
    return true;
  }
  bool key(const std::string& name) {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(size_t /*size*/) { return open(Json::object(), "vocab", Table::kVocabulary); }
  bool start_array(size_t /*size*/) {
    if (table_ != Table::kMerges) return open(Json::array(), "merges", Table::kMerges);
    table_ = Table::kMergePair;
    pair_.clear();
    return true;
  }
  bool end_object() {
    open_.pop_back();
    table_ = Table::kNone;
    return true;
  }
  bool end_array() {
    if (table_ != Table::kMergePair) return end_object();
    if (pair_.size() != 2) fail("merge {} is not a pair of tokens", model_.merges.size());
    model_.merges.emplace_back(std::move(pair_[0]), std::move(pair_[1]));
    table_ = Table::kMerges;
    return true;
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Json::exception& error) {
    fail("it is not valid JSON ({}); download it again", error.what());
  }

 private:
  enum class Table { kNone, kVocabulary, kMerges, kMergePair };

  Json& place(Json value) {
    if (table_ == Table::kVocabulary) fail("the token '{}' has the id {}", key_, value.dump());
    if (table_ != Table::kNone) fail("merge {} is not a pair of tokens", model_.merges.size());
    if (open_.empty()) return document_ = std::move(value);
    Json& parent = *open_.back();
    return (parent.is_array() ? parent.emplace_back() : parent[key_]) = std::move(value);
  }
  bool add(Json value) {
    place(std::move(value));
    return true;
  }
  bool open(Json empty, std::string_view table_key, Table table) {
    if (open_.size() == kMaxDepth) fail("it nests deeper than {} levels", kMaxDepth);
    open_.push_back(&place(std::move(empty)));
    if (in_model_ && open_.size() == 3 && key_ == table_key) table_ = table;
    return true;
  }
  void add_spaced_merge(const std::string& merge) {
    if (merge.starts_with("#version")) return;
    const size_t space = merge.find(' ');
    if (space == std::string::npos) fail("the merge '{}' is not a pair of tokens", merge);
    model_.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }

  Json& document_;
  ModelSpec& model_;
  std::vector<Json*> open_;
  std::string key_;
  std::vector<std::string> pair_;
  bool in_model_ = false;
  Table table_ = Table::kNone;
};

bool flag(const Json& object, const char* key, bool fallback = false) {
  const Json& value = member(object, key);
  return value.is_null() ? fallback : value.get<bool>();
}

[[noreturn]] void refuse(std::string_view part, const Json& value, std::string_view supported) {
  fail("the {} {} is not supported; Nybble reads {}", part, value.dump(), supported);
}

// The steps of one stage of the pipeline, with each Sequence (listed under `key`) flattened.
std::vector<Json> steps_of(const Json& stage, const char* key) {
  if (stage.is_null()) return {};
  if (member(stage, "type") != "Sequence") return std::vector<Json>(1, stage);
  std::vector<Json> steps;
  for (const Json& child : stage.at(key)) {
    for (Json& step : steps_of(child, key)) steps.push_back(std::move(step));
  }
  return steps;
}

void read_model(const Json& model, Spec& spec) {
  const Json& type = member(model, "type");
  if (type.is_null() ? !model.contains("merges") : type != "BPE") refuse("model", type, "BPE");
  for (const char* key :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = member(model, key);
    const bool off = value.is_null() || value == false || value == 0 || value == "";
    if (!off) refuse(format_text("BPE option {} =", key), value, "plain byte-level BPE");
  }
  if (spec.model.vocabulary.empty()) fail("model.vocab is missing or empty");
  spec.model.ignore_merges = flag(model, "ignore_merges");
  spec.has_unknown_token = !member(model, "unk_token").is_null();
}

void read_normalizer(const Json& normalizer, Spec& spec) {
  for (const Json& step : steps_of(normalizer, "normalizers")) {
    if (step.at("type") != "NFC") refuse("normalizer", step.at("type"), "NFC or none");
    spec.nfc = true;
  }
}

void read_split(const Json& split, PreTokenizer& result) {
  if (split.at("behavior") != "Isolated") refuse("Split behavior", split["behavior"], "Isolated");
  // Inverting changes nothing when matches and the text between them are both kept.
  const Json& pattern = split.at("pattern");
  if (!pattern.contains("Regex")) refuse("Split pattern", pattern, "Regex patterns");
  result.add_pattern(pattern["Regex"].get<std::string>());
}

void read_pre_tokenizer(const Json& pre_tokenizer, PreTokenizer& result) {
  constexpr std::string_view kSupported = "Split and Digits steps followed by one ByteLevel";
  const std::vector<Json> steps = steps_of(pre_tokenizer, "pretokenizers");
  if (steps.empty()) refuse("pre-tokenizer", pre_tokenizer, kSupported);
  for (const Json& step : steps) {
    const Json& type = step.at("type");
    const bool last = &step == &steps.back();
    if (type == "Split" && !last) {
      read_split(step, result);
    } else if (type == "Digits" && !last) {
      result.add_digits(flag(step, "individual_digits"));
    } else if (type == "ByteLevel" && last) {
      if (flag(step, "add_prefix_space")) result.add_prefix_space();
      if (flag(step, "use_regex", true)) result.add_pattern(kGpt2Pattern);
    } else {
      refuse("pre-tokenizer", type, kSupported);
    }
  }
}

void read_template(const Json& processor, Spec& spec) {
  int texts = 0;
  for (const Json& piece : processor.at("single")) {
    if (piece.contains("Sequence")) {
      ++texts;
      continue;
    }
    const auto name = piece.at("SpecialToken").at("id").get<std::string>();
    for (const Json& id : processor.at("special_tokens").at(name).at("ids")) {
      (texts == 0 ? spec.prefix : spec.suffix).push_back(to_id(id));
    }
  }
  if (texts != 1) refuse("template", processor["single"], "those that hold the text once");
}

void read_post_processor(const Json& processor, Spec& spec) {
  bool has_template = false;
  for (const Json& step : steps_of(processor, "processors")) {
    const Json& type = step.at("type");
    if (type == "TemplateProcessing" && !std::exchange(has_template, true)) {
      read_template(step, spec);
    } else if (type != "ByteLevel") {  // ByteLevel only adjusts offsets.
      refuse("post-processor", type, "ByteLevel and one TemplateProcessing");
    }
  }
}

void read_added_tokens(const Json& listed, const Json& config, Spec& spec) {
  std::set<std::string> seen;
  const auto add = [&](const Json& token) {
    const auto content = token.at("content").get<std::string>();
    if (content.empty() || !seen.insert(content).second) return;
    const bool special = flag(token, "special");
    spec.added_tokens.push_back({.content = content,
                                 .special = special,
                                 .normalized = flag(token, "normalized", !special),
                                 .single_word = flag(token, "single_word"),
                                 .lstrip = flag(token, "lstrip"),
                                 .rstrip = flag(token, "rstrip")});
  };
  for (const Json& token : listed) add(token);

  std::map<Token, const Json*> by_id;
  for (const auto& [id, token] : member(config, "added_tokens_decoder").items()) {
    expect_shallow_json(id, "a key of added_tokens_decoder");
    by_id[to_id(Json::parse(id))] = &token;
  }
  for (const auto& [id, token] : by_id) add(*token);
}

}  // namespace

Spec parse_spec(std::string_view text, const std::filesystem::path& config) {
  Spec spec;
  try {
    Json document;
    Reader reader(document, spec.model);
    Json::sax_parse(text, &reader);
    read_model(document.at("model"), spec);
    read_normalizer(member(document, "normalizer"), spec);
    read_pre_tokenizer(member(document, "pre_tokenizer"), spec.pre_tokenizer);
    read_post_processor(member(document, "post_processor"), spec);
    const Json& decoder = member(member(document, "decoder"), "type");
    if (decoder != "ByteLevel") refuse("decoder", decoder, "ByteLevel");
    read_added_tokens(member(document, "added_tokens"), read_optional_object(config), spec);
  } catch (const Json::exception& error) {
    fail("it is malformed ({}); download it again", error.what());
  }
  return spec;
}

}  // namespace nybble::bpe

#include "options/arguments.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>

namespace nybble {
namespace {

using Takes = Flag::Takes;

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t index = 0; index < to.size(); ++index) {
      const size_t replaced = diagonal + (letter == to[index] ? 0 : 1);
      diagonal = row[index + 1];
      row[index + 1] = std::min({replaced, diagonal + 1, row[index] + 1});
    }
  }
  return row.back();
}

// Without any keys or value, and with dashes for underscores.
std::string name_in(const std::string& written) {
  std::string name = written.substr(0, written.find_first_of(".="));
  std::ranges::replace(name, '_', '-');
  return name;
}

// A flag as someone wrote it.
struct Spelling {
  const Flag* flag;
  std::string name;  // a long one
  bool negated = false;
  std::optional<std::string> path;  // what follows the first dot
};

class Spellings {
 public:
  explicit Spellings(const std::vector<Flag>& flags) {
    for (const Flag& flag : flags) {
      for (std::string& name : split(flag.names, ',')) {
        const bool negated = name.starts_with('!');
        if (negated) name.erase(0, 1);
        if (name.starts_with('-'))
          known_[name] = {&flag, negated ? name : flag.main_name(), negated};
      }
    }
  }

  Spelling find(const std::string& written) const {
    const size_t dot = written.find('.');
    const std::string name = name_in(written);
    const auto found = known_.find(name);
    Spelling spelling = found != known_.end() ? found->second : complete(name);
    if (dot == std::string::npos) return spelling;
    if (spelling.flag->takes != Takes::object) fail("{} is not JSON, so it has no keys", name);
    spelling.path = written.substr(dot + 1);
    return spelling;
  }

  bool has(const std::string& name) const { return known_.contains(name); }

 private:
  // As argparse does for vLLM: the start of a long name stands for it, if it begins no other.
  Spelling complete(const std::string& start) const {
    std::vector<Spelling> fits;
    for (auto each = known_.lower_bound(start);
         start.starts_with("--") && each != known_.end() && each->first.starts_with(start);
         ++each) {
      const Spelling& fit = each->second;
      if (std::ranges::count(fits, fit.name, &Spelling::name) == 0) fits.push_back(fit);
    }
    if (fits.empty()) fail("there is no flag {}; {}", abridged(start), advice(start));
    if (fits.size() > 1) {
      fail("{} begins several flags, such as {} and {}; write it out", start, fits[0].name,
           fits[1].name);
    }
    return fits.front();
  }

  std::string advice(const std::string& name) const {
    std::vector<std::string> names;
    names.reserve(known_.size());
    for (const auto& entry : known_) names.push_back(entry.first);
    return suggestion(name, names);
  }

  std::map<std::string, Spelling> known_;
};

// `object` with `value` under `keys`. With `appends`, the value's comma-separated parts are added
// to a list there.
Json with_member(const Json& object, std::span<const std::string> keys, bool appends,
                 const Json& value) {
  if (keys.empty()) {
    if (!appends) return value.is_text() ? guess_value(value.text()) : value;
    Json list = object.is_array() ? object : Json::array();
    for (const std::string& part : split(flag_text(value), ',')) list.push(part);
    return list;
  }
  const Json base = object.is_object() ? object : Json();
  return base.with(keys[0], with_member(base[keys[0]], keys.subspan(1), appends, value));
}

// A path is keys joined by dots, and may end in + to append.
Json with_member(const Json& object, std::string_view path, const Json& value) {
  const bool appends = path.ends_with('+');
  const std::vector<std::string> keys = split(path.substr(0, path.size() - appends), '.');
  if (keys.size() > kMaxJsonDepth || std::ranges::count(keys, "") > 0) {
    fail("must be followed by 1 to {} keys, joined by dots, not '.{}'", kMaxJsonDepth,
         abridged(path));
  }
  return with_member(object.unused() ? Json() : object_in(object), keys, appends, value);
}

bool is_flag(const std::string& argument) {
  return argument.size() > 1 && argument[0] == '-' &&
         (argument[1] == '-' || std::isalpha(static_cast<unsigned char>(argument[1])) != 0);
}

// What the caller, or else one file, gives the flags.
class Settings {
 public:
  explicit Settings(const std::vector<Flag>& flags, std::string file = {})
      : flags_(flags), spellings_(flags), file_(std::move(file)) {}

  // Returns false if they ask for help.
  bool add_arguments(std::span<const std::string> arguments) {
    const Flag* list = nullptr;  // that takes the plain arguments which follow
    bool only_plain = false;
    for (auto next = arguments.begin(); next != arguments.end();) {
      const std::string& argument = *next++;
      if (only_plain || !is_flag(argument)) {
        add_argument({list != nullptr ? list : free_position(argument)}, argument);
        continue;
      }
      list = nullptr;
      if (argument == "-h" || argument == "--help" || argument.starts_with("--help=")) return false;
      only_plain = argument == "--";
      if (only_plain) continue;

      std::string name = argument.substr(0, argument.find('='));
      Json value = name.size() < argument.size() ? argument.substr(name.size() + 1) : Json();
      if (name.size() > 2 && !spellings_.has(name) && spellings_.has(name.substr(0, 2))) {  // -O3
        name.resize(2);
        value = argument.substr(2);
      }
      const Spelling use = spellings_.find(name);
      if (!value.present() && use.flag->takes != Takes::nothing) {
        if (next == arguments.end() ||
            (next->starts_with("--") && spellings_.has(name_in(*next)))) {
          fail("{} needs a value", use.name);
        }
        value = *next++;
      }
      add_argument(use, value.otherwise(true));
      if (use.flag->takes_several()) list = use.flag;
    }
    return true;
  }

  // A name's last use counts.
  void add_keyword(const Keyword& keyword) {
    try {
      const Spelling use =
          spellings_.find(keyword.name.starts_with('-') ? keyword.name : "--" + keyword.name);
      const Flag& flag = *use.flag;
      const Json& value = keyword.value;
      if (!value.present() && flag.takes != Takes::secrets) return;
      if (use.name == "--config" && !file_.empty()) fail("one --config file cannot name another");
      Given& given = given_[&flag];
      given.line = keyword.line;
      if (!use.path) given.values.clear();
      if (use.path || !value.is_array() || flag.takes == Takes::json_list) return add(use, value);
      if (!file_.empty() && !flag.takes_several() && flag.takes != Takes::repeated) {
        fail("{} takes one value, not a list", use.name);
      }
      for (const Json& item : value.items()) add(use, item);
      if (flag.takes == Takes::secrets && given.values.empty()) given.values.resize(1);
    } catch (const Error& error) {
      fail("{}{}", place(keyword.line), error.what());
    }
  }

  // In the order of the flags, and without those that `stronger` has.
  void apply(const Settings* stronger = nullptr) const {
    for (const auto& [flag, given] : given_) {
      if (stronger != nullptr && stronger->given_.contains(flag)) continue;
      try {
        for (const Json& value : given.values) {
          flag->set_json ? flag->set_json(value) : flag->set(flag_text(value));
        }
      } catch (const Error& error) {
        fail("{}{} {}", place(given.line), flag->main_name(), error.what());
      }
    }
  }

 private:
  struct Given {
    std::vector<Json> values;
    size_t line = 0;
  };

  std::string place(size_t line) const {
    return file_.empty() ? "" : format_text("{} line {}: ", file_, line);
  }

  const Flag* free_position(const std::string& argument) const {
    for (const Flag& flag : flags_) {
      if (!flag.names.starts_with('-') && !given_.contains(&flag)) return &flag;
    }
    fail("the argument '{}' was not expected; see --help", abridged(argument));
  }

  // A list may also be written [a,b].
  void add_argument(const Spelling& use, const Json& value) {
    const std::string text = use.flag->takes_several() ? value.text() : "";
    if (!text.starts_with('[') || !text.ends_with(']')) return add(use, value);
    for (const std::string& item : split(text.substr(1, text.size() - 2), ','))
      add(use, trimmed(item));
  }

  void add(const Spelling& use, Json value) {
    std::vector<Json>& values = given_[use.flag].values;
    if (use.flag->takes == Takes::nothing) {
      const std::optional<bool> on = read_boolean(flag_text(value));
      if (!on) fail("{} must be true or false, not '{}'", use.name, abridged(flag_text(value)));
      value = *on != use.negated;
    }
    try {
      if (use.path) value = with_member(values.empty() ? Json() : values.back(), *use.path, value);
    } catch (const Error& error) {
      fail("{} {}", use.name, error.what());
    }
    if (!use.flag->takes_several() && use.flag->takes != Takes::repeated) values.clear();
    values.push_back(std::move(value));
  }

  const std::vector<Flag>& flags_;
  Spellings spellings_;
  std::string file_;
  std::map<const Flag*, Given> given_;
};

}  // namespace

std::string suggestion(const std::string& name, const std::vector<std::string>& known) {
  constexpr size_t kShortestPrefix = 5;
  size_t min_distance = 1 + std::min<size_t>(name.size() / 3, 4);
  std::string nearest;
  for (const std::string& each : known) {
    const bool shortened = name.size() >= kShortestPrefix && each.starts_with(name);
    const size_t distance = shortened ? 2 : edit_distance(name, each);
    if (distance >= min_distance) continue;
    min_distance = distance;
    nearest = each;
  }
  return nearest.empty() ? "see --help" : format_text("did you mean {}?", nearest);
}

Flag config_flag() { return {"--config", "FILE", "A YAML file of further flags"}; }

bool set_flags(std::vector<Flag> flags, std::span<const std::string> arguments,
               std::span<const Keyword> keywords) {
  std::optional<std::string> path;
  flags.push_back(config_flag());
  flags.back().set = [&](const std::string& value) { path = value; };
  Settings given(flags);
  for (const Keyword& keyword : keywords) given.add_keyword(keyword);
  if (!given.add_arguments(arguments)) return false;
  given.apply();
  if (!path) return true;
  Settings in_file(flags, *path);
  for (const Keyword& keyword : read_config_file(*path)) in_file.add_keyword(keyword);
  in_file.apply(&given);
  return true;
}

}  // namespace nybble

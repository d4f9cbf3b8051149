#include "cli/arguments.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>

#include "base/error.h"
#include "cli/config_file.h"
#include "cli/flag_json.h"
#include "cli/flag_values.h"

namespace nybble::cli {
namespace {

using server::abridged;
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
          known_[name] = {&flag, negated ? name : main_name(flag), negated};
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
      const auto is_same = [&](const Spelling& fit) { return fit.name == each->second.name; };
      if (std::ranges::none_of(fits, is_same)) fits.push_back(each->second);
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

// The value of a JSON flag, after this use of it.
std::string next_object(const Spelling& use, const std::string& before, const std::string& value) {
  try {
    return use.path ? with_member(before, *use.path, value) : value;
  } catch (const Error& error) {
    fail("{} {}", use.name, error.what());
  }
}

bool switch_value(const Spelling& use, const std::string& text) {
  const std::optional<bool> value = read_boolean(text);
  if (!value) fail("{} must be true or false, not '{}'", use.name, abridged(text));
  return *value;
}

bool is_flag(const std::string& argument) {
  return argument.size() > 1 && argument[0] == '-' &&
         (argument[1] == '-' || std::isalpha(static_cast<unsigned char>(argument[1])) != 0);
}

// What `set` is called with, in turn.
std::vector<std::string> values_of(const ConfigEntry& entry, const Spelling& use) {
  const Takes takes = use.flag->takes;
  if (takes == Takes::nothing) {
    return {switch_value(use, entry.text) != use.negated ? "true" : "false"};
  }
  if (entry.items && takes == Takes::secrets) {
    return entry.items->empty() ? std::vector<std::string>{""} : *entry.items;
  }
  if (entry.items && (takes == Takes::list || takes == Takes::repeated)) return *entry.items;
  if (entry.items && takes != Takes::json_list) fail("{} takes one value, not a list", use.name);
  return {entry.text};
}

}  // namespace

std::string main_name(const Flag& flag) {
  const std::vector<std::string> names = split(flag.names, ',');
  const auto is_long = [](const std::string& name) { return name.starts_with("--"); };
  const auto found = std::find_if(names.begin(), names.end(), is_long);
  return found == names.end() ? names.front() : *found;
}

std::string suggestion(const std::string& name, const std::vector<std::string>& known) {
  constexpr size_t kShortestPrefix = 5;
  size_t least = 1 + std::min<size_t>(name.size() / 3, 4);
  std::string nearest;
  for (const std::string& each : known) {
    const bool shortened = name.size() >= kShortestPrefix && each.starts_with(name);
    const size_t distance = shortened ? 2 : edit_distance(name, each);
    if (distance >= least) continue;
    least = distance;
    nearest = each;
  }
  return nearest.empty() ? "see --help" : format_text("did you mean {}?", nearest);
}

std::vector<std::string> plain_arguments(std::span<const std::string> arguments,
                                         const std::vector<Flag>& flags) {
  const Spellings spellings(flags);
  std::vector<std::string> plain;
  std::map<const Flag*, std::string> objects;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& argument = *next++;
    if (argument == "-h" || argument == "--help" || argument.starts_with("--help=")) {
      return {"--help"};
    }
    if (argument == "--") {
      plain.insert(plain.end(), next - 1, arguments.end());
      break;
    }
    if (!is_flag(argument)) {
      plain.push_back(argument);
      continue;
    }
    std::string name = argument.substr(0, argument.find('='));
    std::optional<std::string> value;
    if (name.size() < argument.size()) value = argument.substr(name.size() + 1);
    if (name.size() > 2 && !spellings.has(name) && spellings.has(name.substr(0, 2))) {  // -O3
      name.resize(2);
      value = argument.substr(2);
    }
    const Spelling use = spellings.find(name);
    if (use.flag->takes == Takes::nothing) {
      const bool on = !value || switch_value(use, *value);
      plain.push_back(on ? use.name : use.name + "=false");
      continue;
    }
    if (!value) {
      if (next == arguments.end() || (next->starts_with("--") && spellings.has(name_in(*next)))) {
        fail("{} needs a value", use.name);
      }
      value = *next++;
    }
    if (use.flag->takes == Takes::object) {
      value = objects[use.flag] = next_object(use, objects[use.flag], *value);
    }
    plain.insert(plain.end(), {use.name, *value});
  }
  return plain;
}

void apply_config_file(const std::string& path, const std::vector<Flag>& flags,
                       const std::set<std::string>& given) {
  struct Setting {
    size_t line = 0;
    std::vector<std::string> values = {""};
  };
  const Spellings spellings(flags);
  std::map<const Flag*, Setting> settings;  // in the order of `flags`; a key's last use counts
  for (const ConfigEntry& entry : read_config_file(path)) {
    try {
      const Spelling use =
          spellings.find(entry.key.starts_with('-') ? entry.key : "--" + entry.key);
      if (entry.is_null && use.flag->takes != Takes::secrets) continue;
      if (use.name == "--config") fail("one --config file cannot name another");
      Setting& setting = settings[use.flag];
      setting = {entry.line, use.path ? std::vector{next_object(use, setting.values[0], entry.text)}
                                      : values_of(entry, use)};
    } catch (const Error& error) {
      fail("{} line {}: {}", path, entry.line, error.what());
    }
  }
  for (const auto& [flag, setting] : settings) {
    if (given.contains(main_name(*flag))) continue;
    try {
      for (const std::string& value : setting.values) flag->set(value);
    } catch (const Error& error) {
      fail("{} line {}: {} {}", path, setting.line, main_name(*flag), error.what());
    }
  }
}

}  // namespace nybble::cli

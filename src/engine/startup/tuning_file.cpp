#include "engine/startup/tuning_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cctype>
#include <charconv>
#include <cstdio>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "kernels/open.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxMicroseconds = 1e12;

std::string device_key(const DeviceInfo& device) {
  return format_text("{}, {}, {} {}", device.name, device.architecture, device.num_sms,
                     device.kind == DeviceKind::cpu ? "threads" : "multiprocessors");
}

ProblemTimes parse_problem(const Json& problem) {
  ProblemTimes times;
  for (const auto& [text, kernels] : problem.members()) {
    int num_tokens = 0;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, num_tokens).ptr != end || num_tokens < 1) {
      kernels.refuse("but its key must be a number of rows");
    }
    for (const auto& [kernel, time] : kernels.members()) {
      times[num_tokens][kernel] = time.number(0, kMaxMicroseconds);
    }
  }
  return times;
}

// Throws if the file is stale or damaged.
Timings parse(const Json& file, const TuningKey& key) {
  for (const auto& [name, current] :
       {std::pair{"device", key.device}, {"driver", key.driver}, {"build", key.build}}) {
    if (file[name].text() != current) file[name].refuse(format_text("and now \"{}\"", current));
  }
  const Json problems = file["microseconds"];
  if (!problems.present()) problems.refuse("but must be an object");
  Timings timings;
  for (const auto& [name, problem] : problems.members()) timings[name] = parse_problem(problem);
  return timings;
}

std::string file_text(const TuningKey& key, const Timings& timings) {
  Json problems = Json::object();
  for (const auto& [name, times] : timings) {
    Json by_tokens;
    for (const auto& [num_tokens, kernels] : times)
      by_tokens.add(std::to_string(num_tokens), kernels);
    problems.add(name, std::move(by_tokens));
  }
  const Json file = {{"device", key.device},
                     {"driver", key.driver},
                     {"build", key.build},
                     {"microseconds", problems}};
  return file.dump(2) + '\n';
}

void replace_file(const fs::path& path, std::string_view text) {
  const fs::path draft = format_text("{}.{}.incomplete", path.string(), gettid());
  try {
    const File file(draft, O_WRONLY | O_CREAT | O_TRUNC);
    file.write(text);
    file.flush();
    if (std::rename(draft.c_str(), path.c_str()) != 0) fail_with_errno("replace", path);
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace

std::string fingerprint(std::span<const fs::path> files) {
  uint64_t hash = 0;
  for (const fs::path& file : files) {
    hash = mix_bits(hash, std::hash<std::string_view>()(MappedFile(file).text()));
  }
  return format_text("{:016x}", hash);
}

TuningKey tuning_key(const DeviceInfo& device) {
  return {device_key(device), device.driver, fingerprint(program_files(device.kind))};
}

fs::path tuning_path(const fs::path& folder, const DeviceInfo& device) {
  std::string name = "tuning-";
  for (const unsigned char letter : device_key(device)) {
    if (std::isalnum(letter) != 0) {
      name += static_cast<char>(std::tolower(letter));
    } else if (name.back() != '-') {
      name += '-';
    }
  }
  return folder / (name + ".json");
}

Timings read_tuning_file(const fs::path& path, const TuningKey& key) {
  try {
    const Json file = Json::read_if_exists(path);
    if (file.present()) return parse(file, key);
  } catch (const Error& error) {
    log_warning("ignoring the tuning file until `nybble tune` replaces it: {}", error.what());
  }
  return {};
}

void update_tuning_file(const fs::path& path, const TuningKey& key, const Timings& timings) {
  Timings merged = read_tuning_file(path, key);
  for (const auto& [name, times] : timings) {
    for (const auto& [num_tokens, kernels] : times) merged[name][num_tokens] = kernels;
  }
  replace_file(path, file_text(key, merged));
}

}  // namespace nybble

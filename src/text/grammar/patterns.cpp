#include "text/grammar/patterns.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <vector>

namespace nybble::grammar {
namespace {

using RegexKind = RegexNode::Kind;

constexpr size_t kMaxPatternNodes = size_t{1} << 17;
// Threads visited for one pattern: about a second.
constexpr size_t kMaxWork = size_t{1} << 23;

// What an automaton's texts have to do with the matches of a pattern.
enum class Place : uint8_t {
  anywhere,     // they hold one
  at_start,     // they begin with one, and begin the whole text
  after_start,  // they begin with one, somewhere else
  at_end,       // they end with one
};

bool holds(const CharSet& set, char32_t code) {
  const auto range = std::ranges::lower_bound(set, code, {}, &CharSet::value_type::second);
  return range != set.end() && range->first <= code;
}

// Thompson's construction, then the subset construction. A thread that passes a lookahead carries
// that lookahead's own automaton along, and a lookbehind's automaton runs beside all threads.
class Compiler {
 public:
  Compiler(const RegexNode& root, Place place, size_t& work) : place_(place), work_(work) {
    nodes_.emplace_back();
    entry_ = emit(root, kMatch);
  }

  Texts run() {
    Key start{.behind = std::vector<uint32_t>(lookbehinds_.size())};
    for (size_t index = 0; index < lookbehinds_.size(); ++index) {
      start.behind[index] = lookbehinds_[index]->start();
    }
    close(start, {{entry_}}, place_ != Place::after_start);
    return explore(start, [&](const Key& key, const auto& edge) {
      for (const auto& [first, last] : ranges_between(boundaries(key))) {
        Key next = step(key, first);
        if (!next.threads.empty() || restarts()) edge(first, last, std::move(next));
      }
      return std::ranges::any_of(key.threads, [&](const Thread& thread) {
        return thread.node == kMatch && std::ranges::all_of(thread.ahead, [&](const auto& ahead) {
                 return lookaheads_[ahead.first]->accepts(ahead.second);
               });
      });
    });
  }

 private:
  static constexpr uint32_t kMatch = 0;

  struct Node {
    const RegexNode* test = nullptr;  // none for a fork
    std::vector<uint32_t> next;
  };
  struct Thread {
    uint32_t node;
    std::set<std::pair<uint32_t, uint32_t>> ahead;  // each open lookahead, and its state
    auto operator<=>(const Thread&) const = default;
  };
  struct Key {
    std::vector<Thread> threads;
    std::vector<uint32_t> behind;  // each lookbehind's state
    auto operator<=>(const Key&) const = default;
  };

  bool restarts() const { return place_ == Place::anywhere || place_ == Place::at_end; }

  uint32_t add(Node node) {
    if (nodes_.size() == kMaxPatternNodes) throw TooComplex("a pattern repeats too often");
    nodes_.push_back(std::move(node));
    return nodes_.size() - 1;
  }

  // Returns the node that matches `regex` and goes on to `next`.
  uint32_t emit(const RegexNode& regex, uint32_t next) {
    if (regex.kind == RegexKind::sequence) {
      for (size_t index = regex.children.size(); index-- > 0;) {
        next = emit(regex.children[index], next);
      }
      return next;
    }
    if (regex.kind == RegexKind::choice) {
      Node fork;
      for (const RegexNode& child : regex.children) fork.next.push_back(emit(child, next));
      return add(std::move(fork));
    }
    if (regex.kind == RegexKind::repeat) return emit_repeat(regex, next);
    if (regex.kind == RegexKind::lookbehind && !lookbehind_of_.contains(&regex)) {
      if (!restarts()) throw TooComplex("a pattern has a lookbehind inside a lookahead");
      lookbehind_of_[&regex] = lookbehinds_.size();
      lookbehinds_.push_back(Compiler(regex.children[0], Place::at_end, work_).run());
    }
    if (regex.kind == RegexKind::lookahead && place_ == Place::at_end) {
      throw TooComplex("a pattern has a lookahead inside a lookbehind");
    }
    return add({&regex, {next}});
  }

  uint32_t emit_repeat(const RegexNode& regex, uint32_t exit) {
    const RegexNode& body = regex.children[0];
    uint32_t next = exit;
    if (regex.max == kUnbounded) {
      next = add({});
      const uint32_t again = emit(body, next);
      nodes_[next].next = {again, exit};
    } else {
      for (uint32_t count = regex.min; count < regex.max; ++count) {
        next = add({.next = {emit(body, next), exit}});
      }
    }
    for (uint32_t count = 0; count < regex.min; ++count) next = add({.next = {emit(body, next)}});
    return next;
  }

  uint32_t lookahead(const RegexNode& regex, bool at_start) {
    const auto [found, added] = lookahead_of_.try_emplace({&regex, at_start}, lookaheads_.size());
    if (added) {
      const Place place = at_start ? Place::at_start : Place::after_start;
      const Texts texts = Compiler(regex.children[0], place, work_).run();
      lookaheads_.push_back(regex.negative ? complement(texts) : texts);
    }
    return found->second;
  }

  // False if the lookahead has failed. One that can no longer fail is dropped.
  bool carry(Thread& thread, uint32_t index, uint32_t state) const {
    if (state == kNoState) return false;
    const Dfa::State& own = lookaheads_[index]->states[state];
    const auto& edges = own.edges;  // The two sides of the surrogates, if it takes everything.
    const bool settled = own.accepts && edges.size() == 2 && edges[0].first == 0 &&
                         edges[0].last == 0xD7FF && edges[1].first == 0xE000 &&
                         edges[1].last == kLastChar && edges[0].target == state &&
                         edges[1].target == state;
    if (!settled) thread.ahead.emplace(index, state);
    return true;
  }

  // Gives `key` the threads that wait for a character, or have matched, once `work` has run.
  void close(Key& key, std::vector<Thread> work, bool at_start) {
    std::set<Thread> seen;
    while (!work.empty()) {
      Thread thread = std::move(work.back());
      work.pop_back();
      if (++work_ > kMaxWork) throw TooComplex("a pattern has too many ways to match");
      if (!seen.insert(thread).second) continue;
      if (thread.node == kMatch && thread.ahead.empty() && place_ != Place::at_end) {
        key = {.threads = {thread}};  // Whatever follows, there is a match.
        return;
      }
      const RegexNode* test = nodes_[thread.node].test;
      if (thread.node == kMatch || (test != nullptr && test->kind == RegexKind::chars)) {
        key.threads.push_back(std::move(thread));
      } else if (test == nullptr || passes(*test, thread, key, at_start)) {
        for (const uint32_t next : nodes_[thread.node].next) work.push_back({next, thread.ahead});
      }
    }
    std::ranges::sort(key.threads);
  }

  bool passes(const RegexNode& test, Thread& thread, const Key& key, bool at_start) {
    if (test.kind == RegexKind::start) return at_start;
    if (test.kind == RegexKind::lookbehind) {
      const uint32_t index = lookbehind_of_.at(&test);
      return lookbehinds_[index]->accepts(key.behind[index]) != test.negative;
    }
    const uint32_t index = lookahead(test, at_start);
    return carry(thread, index, lookaheads_[index]->start());
  }

  std::vector<char32_t> boundaries(const Key& key) const {
    std::vector<char32_t> codes;
    for (const Thread& thread : key.threads) {
      for (const auto& [index, state] : thread.ahead) {
        lookaheads_[index]->add_boundaries(state, codes);
      }
      if (thread.node == kMatch) continue;
      for (const auto& [first, last] : nodes_[thread.node].test->chars) {
        codes.insert(codes.end(), {first, last + 1});
      }
    }
    for (size_t index = 0; index < key.behind.size(); ++index) {
      lookbehinds_[index]->add_boundaries(key.behind[index], codes);
    }
    return codes;
  }

  Key step(const Key& key, char32_t code) {
    Key next;
    for (size_t index = 0; index < key.behind.size(); ++index) {
      next.behind.push_back(lookbehinds_[index]->next(key.behind[index], code));
    }
    // The last is run first, so a finished match is found before a new attempt needs `behind`.
    std::vector<Thread> moved;
    if (restarts()) moved.push_back({entry_});
    work_ += key.threads.size();
    for (const Thread& thread : key.threads) {
      const Node& node = nodes_[thread.node];
      const bool matched = thread.node == kMatch;
      if (matched ? place_ == Place::at_end : !holds(node.test->chars, code)) continue;
      Thread own{matched ? kMatch : node.next[0]};
      if (std::ranges::all_of(thread.ahead, [&](const auto& ahead) {
            return carry(own, ahead.first, lookaheads_[ahead.first]->next(ahead.second, code));
          })) {
        moved.push_back(std::move(own));
      }
    }
    close(next, std::move(moved), false);
    return next;
  }

  Place place_;
  size_t& work_;
  std::vector<Node> nodes_;
  uint32_t entry_ = 0;
  std::vector<Texts> lookaheads_;
  std::vector<Texts> lookbehinds_;
  std::map<std::pair<const RegexNode*, bool>, uint32_t> lookahead_of_;
  std::map<const RegexNode*, uint32_t> lookbehind_of_;
};

Texts compile(const RegexNode& root) {
  size_t work = 0;
  return Compiler(root, Place::anywhere, work).run();
}

}  // namespace

RegexNode Patterns::parse(const std::string& pattern, Agreement agreement) {
  const Regex checked(pattern);
  return parse_regex(pattern, agreement, classes_);
}

Texts Patterns::matching(const std::string& pattern, Agreement agreement) {
  const auto [found, added] = compiled_.try_emplace({pattern, agreement});
  if (added) found->second = compile(parse(pattern, agreement));
  if (found->second == nullptr) throw TooComplex("a pattern is too complex");
  return found->second;
}

BoundedTexts Patterns::bounded(const std::string& pattern) {
  RegexNode root = parse(pattern, Agreement::every_engine);
  auto& parts = root.children;
  const bool counted = root.kind == RegexKind::sequence && parts.size() == 3 &&
                       parts[0].kind == RegexKind::start && parts[1].kind == RegexKind::repeat &&
                       parts[1].children[0].kind == RegexKind::chars && pattern.ends_with("}$") &&
                       parts[2].kind == RegexKind::lookahead;
  if (!counted) return {matching(pattern)};
  const uint32_t min = std::exchange(parts[1].min, 0);
  const uint32_t max = std::exchange(parts[1].max, kUnbounded);
  return {compile(root), min, max};
}

std::string regex_quoted(std::string_view text) {
  std::string quoted;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) quoted += '\\';
    quoted += byte;
  }
  return quoted;
}

}  // namespace nybble::grammar

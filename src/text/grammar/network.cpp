#include "text/grammar/network.h"

#include <utility>

#include "base/error.h"

namespace nybble::grammar {
namespace {

using Kind = Network::Edge::Kind;

constexpr size_t kMaxNodes = size_t{1} << 20;

}  // namespace

Node Network::add_node() {
  if (edges_.size() == kMaxNodes) fail("it needs over {} nodes; make it simpler", kMaxNodes);
  edges_.emplace_back();
  return edges_.size() - 1;
}

Node Network::add_edge(Node from, Edge edge) {
  const Node target = edge.target = add_node();
  edges_[from].push_back(std::move(edge));
  return target;
}

void Network::link(Node from, Node to) { edges_[from].push_back({.target = to}); }

Node Network::literal(Node from, std::string_view bytes) {
  return add_edge(from,
                  {.kind = bytes.empty() ? Kind::skip : Kind::bytes, .bytes = std::string(bytes)});
}

Node Network::text(Node from, const Lexeme& lexeme, bool distinct) {
  if (lexeme.empty()) return add_node();
  has_distinct_texts_ = has_distinct_texts_ || distinct;
  return add_edge(from, {.kind = Kind::lexeme, .distinct = distinct, .lexeme = &lexeme});
}

Node Network::call(Node from, Node callee) {
  return add_edge(from, {.kind = Kind::call, .callee = callee});
}

const Lexeme& Network::lexeme(const BoundedTexts& texts, Spelling spelling) {
  return lexemes_.try_emplace({texts.texts.get(), texts.min, texts.max, spelling}, texts, spelling)
      .first->second;
}

// An edge that calls nothing has kReturn as its callee, which is live from the start.
void Network::trim() {
  std::vector<std::vector<std::pair<Node, const Edge*>>> users(edges_.size());
  for (Node node = 0; node < edges_.size(); ++node) {
    for (const Edge& edge : edges_[node]) {
      users[edge.target].emplace_back(node, &edge);
      if (edge.kind == Kind::call) users[edge.callee].emplace_back(node, &edge);
    }
  }
  std::vector<bool> live(edges_.size());
  const auto is_dead = [&](const Edge& edge) { return !live[edge.target] || !live[edge.callee]; };
  live[kReturn] = true;
  for (std::vector<Node> work = {kReturn}; !work.empty();) {
    const Node done = work.back();
    work.pop_back();
    for (const auto& [node, edge] : users[done]) {
      if (live[node] || is_dead(*edge)) continue;
      live[node] = true;
      work.push_back(node);
    }
  }
  for (std::vector<Edge>& edges : edges_) std::erase_if(edges, is_dead);
}

}  // namespace nybble::grammar

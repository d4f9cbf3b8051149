// Lets the Python tests call the text layer: one JSON request a line in, one JSON reply a line out.
#include <nlohmann/json.hpp>

#include <iostream>
#include <optional>

#include "base/error.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;

Json answer(const Json& request, std::optional<Tokenizer>& tokenizer,
            std::optional<PassageCache>& passages) {
  const auto text = [&](const char* key) { return request.at(key).get<std::string>(); };
  const std::string call = text("call");
  if (call == "load") {
    passages.emplace(size_t{1} << 20);
    return tokenizer.emplace(text("path")).size();
  }
  if (call == "encode") return tokenizer.value().encode(text("text"), request.at("special"));
  if (call == "encode_chat") {
    MarkedText chat;
    for (const Json& part : request.at("parts"))
      chat.append(part.at(0).get<std::string>(), part.at(1));
    return tokenizer.value().encode_chat(chat, false, SIZE_MAX, {.cache = &passages.value()});
  }
  if (call == "spelling") return tokenizer.value().spelling_of(request.at("id"));
  if (call == "decode") {
    return tokenizer.value().decode(request.at("ids").get<std::vector<Token>>(),
                                    request.at("skip"));
  }
  if (call == "nfc") return to_nfc(text("text"));
  if (call == "repair") {
    const auto bytes = request.at("bytes").get<std::vector<uint8_t>>();
    return to_valid_utf8(std::string(bytes.begin(), bytes.end()));
  }
  if (call == "render") return ChatTemplate(text("source"), {}).render(request.at("variables"));
  fail("no call is named {}", call);
}

}  // namespace
}  // namespace nybble

int main() try {
  std::optional<nybble::Tokenizer> tokenizer;
  std::optional<nybble::PassageCache> passages;
  for (std::string line; std::getline(std::cin, line);) {
    nybble::Json reply;
    try {
      reply["result"] = nybble::answer(nybble::Json::parse(line), tokenizer, passages);
    } catch (const nybble::Error& error) {
      reply["error"] = error.what();
    }
    std::cout << reply.dump() << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

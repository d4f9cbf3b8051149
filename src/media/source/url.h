// Reads the file that a client's URL names, as far as the operator allows. Every Error has a
// message that can follow "the image cannot be used:", and that stays the same from turn to turn.
#pragma once

#include <chrono>
#include <filesystem>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "media/source/address.h"

namespace nybble {

struct UrlRules {
  std::filesystem::path local_folder;  // canonical; empty allows no file
  // If there are any, only these hosts are fetched, whatever their addresses. In lower case.
  std::vector<std::string> hosts;
  bool (*may_connect)(const sockaddr&) = is_public_address;         // if there are none
  std::chrono::milliseconds fetch_time = std::chrono::seconds(10);  // with all redirects
};

// Whether read_url would go to the network.
bool is_remote_url(std::string_view url);

// Takes data:, file:, http: and https: URLs.
std::string read_url(const std::string& url, const UrlRules& rules,
                     const std::stop_token& stop = {});

}  // namespace nybble

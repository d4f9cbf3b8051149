// The files of src/server/page and their library, which cmake/embed.cmake builds into the program.
#pragma once

#include <span>
#include <string_view>

namespace nybble::server {

struct PageFile {
  std::string_view name;
  std::string_view bytes;
};

std::span<const PageFile> page_files();

}  // namespace nybble::server

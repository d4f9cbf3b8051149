# cmake -DOUTPUT=FILE.cpp -DINPUTS=A;B -P embed.cmake writes the definition of page_files(), which
# src/server/page_files.h declares.

set(entries "")
foreach(input ${INPUTS})
  cmake_path(GET input FILENAME name)
  file(SIZE ${input} size)
  file(READ ${input} bytes HEX)
  string(REGEX REPLACE ".." "\\\\x\\0" bytes "${bytes}")
  string(APPEND entries "      {\"${name}\", {\"${bytes}\", ${size}}},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"server/page_files.h\"

std::span<const nybble::server::PageFile> nybble::server::page_files() {
  static constexpr PageFile kFiles[] = {
${entries}  };
  return kFiles;
}
")

# xgrammar as a target of our own: its CMake files insist on -Werror, LTO and Python bindings.

find_path(XGRAMMAR_SOURCE_DIR cpp/grammar_matcher.cc PATHS ${CMAKE_PREFIX_PATH}
          PATH_SUFFIXES src/xgrammar REQUIRED)
file(GLOB_RECURSE sources ${XGRAMMAR_SOURCE_DIR}/cpp/*.cc)
list(FILTER sources EXCLUDE REGEX "/tvm_ffi/[^/]*$")

add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_compile_options(xgrammar PRIVATE -w)
# src/text/grammar/xgrammar.cpp receives its errors and warnings.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_include_directories(
  xgrammar SYSTEM
  PUBLIC ${XGRAMMAR_SOURCE_DIR}/include ${XGRAMMAR_SOURCE_DIR}/3rdparty/dlpack/include
  PRIVATE ${XGRAMMAR_SOURCE_DIR}/3rdparty/picojson)
target_link_libraries(xgrammar PUBLIC Threads::Threads)

# These run once for a grammar and not for each token, and are the slowest to compile.
list(FILTER sources INCLUDE REGEX "(converter[^/]*|converter_ext/.*|structural_tag|_parser|_printer)\\.cc$")
list(FILTER sources EXCLUDE REGEX "earley_parser")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)

# xgrammar as a target of our own: its CMake files insist on -Werror, LTO and Python bindings.

find_path(XGRAMMAR_SOURCE_DIR cpp/grammar_matcher.cc PATHS ${CMAKE_PREFIX_PATH}
          PATH_SUFFIXES src/xgrammar REQUIRED)
file(GLOB_RECURSE sources ${XGRAMMAR_SOURCE_DIR}/cpp/*.cc)
list(FILTER sources EXCLUDE REGEX "/tvm_ffi/[^/]*$")

# These run once for a grammar and not for each token, and are the slowest to optimize.
set(cold ${sources})
list(FILTER cold INCLUDE REGEX "(converter[^/]*|converter_ext/.*|structural_tag|grammar_parser|_printer)\\.cc$")
list(REMOVE_ITEM sources ${cold})
add_library(xgrammar_cold OBJECT ${cold})
target_compile_options(xgrammar_cold PRIVATE -O0)
add_library(xgrammar STATIC ${sources} $<TARGET_OBJECTS:xgrammar_cold>)
target_link_libraries(xgrammar PUBLIC Threads::Threads)

# It has a private name that json_schema_converter.cc has too.
list(FILTER cold INCLUDE REGEX "/minimax_m3.cc$")
set_source_files_properties(${cold} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

foreach(target xgrammar xgrammar_cold)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17 UNITY_BUILD ${NYBBLE_UNITY}
                        UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${target} PRIVATE -w)
  # src/text/grammar/xgrammar.cpp receives its errors and warnings.
  target_compile_definitions(${target} PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
  target_include_directories(
    ${target} SYSTEM
    PUBLIC ${XGRAMMAR_SOURCE_DIR}/include ${XGRAMMAR_SOURCE_DIR}/3rdparty/dlpack/include
    PRIVATE ${XGRAMMAR_SOURCE_DIR}/3rdparty/picojson)
endforeach()

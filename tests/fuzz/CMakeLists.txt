# libFuzzer targets for the readers of a checkpoint's files. This is a project of its own, for clang;
# fuzz.py builds and runs it.
cmake_minimum_required(VERSION 3.24)
set(targets safetensors config tokenizer template)

# In the main build, this only tells clang-tidy how to read the files.
if(NOT CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  list(TRANSFORM targets APPEND _fuzzer.cpp)
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${targets})
  target_link_libraries(fuzz_sources PRIVATE nybble_text)
  return()
endif()

project(nybble_fuzz LANGUAGES CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(src ${root}src)
list(PREPEND CMAKE_PREFIX_PATH ${root}.deps)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

set(CMAKE_CXX_STANDARD 20)
add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                    -fno-sanitize-recover=all)
add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION _GLIBCXX_ASSERTIONS
                        SPDLOG_FMT_EXTERNAL)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${src})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})

# readers(NAME globs...) makes a library of those files of src/.
function(readers name)
  list(TRANSFORM ARGN PREPEND ${src}/)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  list(REMOVE_ITEM sources ${src}/checkpoint/hub.cpp ${src}/checkpoint/progress.cpp)
  add_library(${name} STATIC ${sources})
endfunction()
readers(common base/*.cpp
        text/marked_text.cpp text/text_files.cpp text/utf8.cpp text/unicode.cpp)
readers(checkpoint checkpoint/*.cpp checkpoint/exporters/*.cpp checkpoint/formats/*.cpp)
readers(bpe text/tokenizer.cpp text/bpe/*.cpp)
readers(jinja text/chat_template.cpp text/jinja/*.cpp)

set(libraries checkpoint checkpoint bpe jinja)
foreach(target library IN ZIP_LISTS targets libraries)
  add_executable(${target}_fuzzer ${target}_fuzzer.cpp)
  target_link_libraries(${target}_fuzzer PRIVATE ${library} common)
endforeach()

find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)
find_package(simdjson REQUIRED)
nybble_layer(base ${UTF8PROC_LIBRARY} fmt::fmt nlohmann_json::nlohmann_json simdjson::simdjson
             Threads::Threads ${CMAKE_DL_LIBS})

# spdlog is used header-only: its conda-forge library needs a newer libstdc++ than Debian 12 has.
find_path(SPDLOG_INCLUDE_DIR spdlog/spdlog.h REQUIRED)
find_path(CURL_INCLUDE_DIR curl/curl.h REQUIRED)  # The library is loaded at run time.
target_include_directories(nybble_base SYSTEM PRIVATE ${SPDLOG_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR}
                                                      ${CURL_INCLUDE_DIR})
target_compile_definitions(nybble_base PRIVATE SPDLOG_FMT_EXTERNAL)
set_source_files_properties(version.cpp PROPERTIES
                            COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

nybble_layer(core fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)

# spdlog is used header-only: its conda-forge library needs a newer libstdc++ than Debian 12 has.
find_path(SPDLOG_INCLUDE_DIR spdlog/spdlog.h REQUIRED)
target_include_directories(nybble_core SYSTEM PRIVATE ${SPDLOG_INCLUDE_DIR})
target_compile_definitions(nybble_core PRIVATE SPDLOG_FMT_EXTERNAL)

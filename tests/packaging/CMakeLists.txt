# For clang-tidy, which needs its command line. The tests build it against an installed copy.
add_executable(ask EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/ask.cpp)
target_link_libraries(ask PRIVATE nybble_library)

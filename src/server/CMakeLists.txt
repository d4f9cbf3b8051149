nybble_layer(server nybble_frontend)

find_path(BEAST_INCLUDE_DIR boost/beast.hpp REQUIRED)
target_include_directories(nybble_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

# The package's own CMake file would also want curl and zlib, for parts that are not used.
find_path(PROMETHEUS_INCLUDE_DIR prometheus/registry.h REQUIRED)
find_library(PROMETHEUS_LIBRARY prometheus-cpp-core REQUIRED)
target_include_directories(nybble_server SYSTEM PRIVATE ${PROMETHEUS_INCLUDE_DIR})
target_link_libraries(nybble_server PRIVATE ${PROMETHEUS_LIBRARY})

# The page at /. Its files, and its one library, become data in the program.
find_file(MARKDOWN_IT markdown-it.min.js PATH_SUFFIXES share/javascript/markdown-it REQUIRED)
file(GLOB page CONFIGURE_DEPENDS page/*.html page/*.css page/*.js)
list(APPEND page ${MARKDOWN_IT})
set(embed ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
add_custom_command(OUTPUT page_files.cpp DEPENDS ${page} ${embed} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DOUTPUT=page_files.cpp "-DINPUTS=${page}" -P ${embed})
target_sources(nybble_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp)

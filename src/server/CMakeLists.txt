nybble_layer(server nybble_frontend)

find_path(BEAST_INCLUDE_DIR boost/beast.hpp REQUIRED)
target_include_directories(nybble_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

# The package's own CMake file would also want curl and zlib, for parts that are not used.
find_path(PROMETHEUS_INCLUDE_DIR prometheus/registry.h REQUIRED)
find_library(PROMETHEUS_LIBRARY prometheus-cpp-core REQUIRED)
target_include_directories(nybble_server SYSTEM PRIVATE ${PROMETHEUS_INCLUDE_DIR})
target_link_libraries(nybble_server PRIVATE ${PROMETHEUS_LIBRARY})

nybble_layer(server nybble_core nybble_engine)

find_path(BEAST_INCLUDE_DIR boost/beast.hpp REQUIRED)
target_include_directories(nybble_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

find_path(BEAST_INCLUDE_DIR boost/beast.hpp REQUIRED)

nybble_layer(frontend nybble_engine)
target_include_directories(nybble_frontend SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

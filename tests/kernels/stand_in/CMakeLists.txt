# Stand-ins for a GPU's back end and for NVIDIA's driver, which tests/client/test_cards.py uses.

add_library(stand_in_backend MODULE backend.cpp)
target_link_libraries(stand_in_backend PRIVATE nybble_engine_harness)
add_library(stand_in_driver MODULE driver.cpp)
set_target_properties(stand_in_backend stand_in_driver PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in COMPILE_OPTIONS -O0)

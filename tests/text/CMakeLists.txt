nybble_test(text nybble_text)

add_executable(text_driver driver/main.cpp)
target_link_libraries(text_driver PRIVATE nybble_text)

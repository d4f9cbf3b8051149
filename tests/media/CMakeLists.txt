nybble_test(media nybble_media)

add_executable(media_driver driver/main.cpp)
target_link_libraries(media_driver PRIVATE nybble_media)

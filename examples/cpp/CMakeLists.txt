cmake_minimum_required(VERSION 3.24)
project(ask LANGUAGES CXX)

find_package(nybble 0.1 REQUIRED)

add_executable(ask ask.cpp)
target_link_libraries(ask PRIVATE nybble::nybble)

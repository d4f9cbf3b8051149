find_package(GTest REQUIRED CONFIG)

add_library(nybble_test_support INTERFACE)
target_include_directories(nybble_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(nybble_test_support INTERFACE
                           NYBBLE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(nybble_test_support INTERFACE nybble_base GTest::gmock GTest::gtest_main)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt kernels/*/CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

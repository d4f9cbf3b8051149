# The CDNA kernel sources, on the emulator of a 64-lane wave.

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/hip/cdna/*.cpp)
add_library(nybble_cdna_emulator STATIC cdna_emulator.cpp ${kernels})
target_link_libraries(nybble_cdna_emulator PUBLIC nybble_gpu_emulator64 nybble_graph)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(cdna_emulator_test ${tests})
target_link_libraries(cdna_emulator_test PRIVATE nybble_cdna_emulator nybble_engine_harness)
target_compile_options(cdna_emulator_test PRIVATE -O0)
add_test(NAME cdna_emulator COMMAND cdna_emulator_test)

# The real library, over a stand-in for HIP's runtime that the program exports.
if(TARGET nybble_hip)
  add_executable(hip_host_test host_test.hip)
  set_source_files_properties(host_test.hip PROPERTIES LANGUAGE CXX)
  set_target_properties(hip_host_test PROPERTIES ENABLE_EXPORTS ON)
  target_compile_options(hip_host_test PRIVATE -O0)
  target_compile_definitions(hip_host_test PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(hip_host_test SYSTEM PRIVATE ${NYBBLE_HIP_INCLUDE_DIR})
  target_link_libraries(hip_host_test PRIVATE nybble_test_support nybble_catalog nybble_device
                        ${CMAKE_DL_LIBS})
  target_compile_definitions(hip_host_test PRIVATE NYBBLE_HIP_LIBRARY="$<TARGET_FILE:nybble_hip>"
                             NYBBLE_HIP_TARGETS="$<JOIN:${NYBBLE_HIP_ARCHITECTURES}, >")
  add_dependencies(hip_host_test nybble_hip)
  add_test(NAME hip_host COMMAND hip_host_test)
endif()

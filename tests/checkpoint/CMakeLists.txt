nybble_test(checkpoint nybble_models)
target_include_directories(checkpoint_test SYSTEM PRIVATE ${BOOST_HASH2_INCLUDE_DIR})  # for CRC-32

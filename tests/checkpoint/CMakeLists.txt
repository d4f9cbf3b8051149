nybble_test(checkpoint nybble_checkpoint)
target_include_directories(checkpoint_test SYSTEM PRIVATE ${BOOST_HASH2_INCLUDE_DIR})  # for CRC-32

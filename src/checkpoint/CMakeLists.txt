find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

nybble_layer(checkpoint nybble_base ${PCRE2_LIBRARY})

find_path(BOOST_HASH2_INCLUDE_DIR boost/hash2/sha2.hpp REQUIRED)
target_include_directories(nybble_checkpoint SYSTEM PRIVATE ${CURL_INCLUDE_DIR} ${PCRE2_INCLUDE_DIR}
                                                            ${BOOST_HASH2_INCLUDE_DIR})

find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)
find_path(BOOST_UNORDERED_INCLUDE_DIR boost/unordered/unordered_flat_map.hpp REQUIRED)
# deps.txt says why it may be in that folder.
find_path(JSONCONS_INCLUDE_DIR jsoncons_ext/jsonschema/jsonschema.hpp PATHS ${CMAKE_PREFIX_PATH}
          PATH_SUFFIXES lib/R/library/rjsoncons/include REQUIRED)

include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

nybble_layer(text nybble_checkpoint ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
target_link_libraries(nybble_text PRIVATE xgrammar)
target_include_directories(nybble_text SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR}
                                                      ${BOOST_UNORDERED_INCLUDE_DIR} ${JSONCONS_INCLUDE_DIR})

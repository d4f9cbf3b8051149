find_package(hwy 1.4 REQUIRED CONFIG)
find_path(PNG_INCLUDE_DIR png.h REQUIRED)
find_path(JPEG_INCLUDE_DIR jpeglib.h REQUIRED)
find_path(WEBP_INCLUDE_DIR webp/demux.h REQUIRED)
find_path(BOOST_HASH2_INCLUDE_DIR boost/hash2/blake2.hpp REQUIRED)
find_library(PNG_LIBRARY png16 REQUIRED)
find_library(JPEG_LIBRARY jpeg REQUIRED)
find_library(WEBP_DEMUX_LIBRARY webpdemux REQUIRED)

nybble_layer(media nybble_base)
target_link_libraries(nybble_media PRIVATE hwy::hwy ${PNG_LIBRARY} ${JPEG_LIBRARY}
                                           ${WEBP_DEMUX_LIBRARY})
target_include_directories(nybble_media SYSTEM PRIVATE ${PNG_INCLUDE_DIR} ${JPEG_INCLUDE_DIR}
                           ${WEBP_INCLUDE_DIR} ${BOOST_HASH2_INCLUDE_DIR} ${CURL_INCLUDE_DIR})
# Highway compiles the file once for each of these that the architecture has, and for its baseline.
set_source_files_properties(resize.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=(~(HWY_SSE2|HWY_AVX2|HWY_AVX3|HWY_ALL_NEON|HWY_EMU128));HWY_BROKEN_EMU128=0")

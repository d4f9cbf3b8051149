find_path(YAML_INCLUDE_DIR yaml.h REQUIRED)
find_library(YAML_LIBRARY yaml REQUIRED)

nybble_layer(options nybble_frontend ${YAML_LIBRARY})
target_include_directories(nybble_options SYSTEM PRIVATE ${YAML_INCLUDE_DIR})

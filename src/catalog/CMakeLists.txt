nybble_layer(catalog nybble_core)

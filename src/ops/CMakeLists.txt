nybble_layer(ops nybble_core)

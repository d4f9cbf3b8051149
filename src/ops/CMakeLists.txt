nybble_layer(ops nybble_base)

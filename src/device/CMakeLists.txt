nybble_layer(device nybble_base)

nybble_layer(checkpoint nybble_core)

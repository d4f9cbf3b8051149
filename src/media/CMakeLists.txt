nybble_layer(media nybble_base)

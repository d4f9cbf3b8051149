nybble_layer(timing nybble_backend nybble_ops)

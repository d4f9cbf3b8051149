nybble_layer(timing nybble_backend)

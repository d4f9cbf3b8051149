nybble_layer(timing nybble_catalog nybble_ops)

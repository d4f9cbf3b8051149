nybble_layer(catalog nybble_device nybble_ops)

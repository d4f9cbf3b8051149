nybble_layer(catalog nybble_device)

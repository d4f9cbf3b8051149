nybble_layer(plan nybble_catalog)

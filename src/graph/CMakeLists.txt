nybble_layer(graph nybble_catalog)

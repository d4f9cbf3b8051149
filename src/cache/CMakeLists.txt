nybble_layer(cache nybble_graph)

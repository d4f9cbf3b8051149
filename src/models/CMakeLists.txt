nybble_layer(models nybble_graph)

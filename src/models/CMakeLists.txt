nybble_layer(models nybble_graph nybble_media)

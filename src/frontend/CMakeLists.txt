nybble_layer(frontend nybble_engine)

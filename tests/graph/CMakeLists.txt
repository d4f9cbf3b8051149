nybble_test(graph nybble_engine)

nybble_test(graph nybble_graph)

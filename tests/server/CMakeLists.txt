nybble_test(server nybble_server)

nybble_test(base)

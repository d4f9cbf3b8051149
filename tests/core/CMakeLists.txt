nybble_test(core)

nybble_test(ops nybble_ops)

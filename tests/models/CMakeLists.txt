nybble_test(models nybble_engine)

nybble_test(engine nybble_engine)

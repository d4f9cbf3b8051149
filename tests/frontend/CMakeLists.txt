nybble_test(frontend nybble_frontend)

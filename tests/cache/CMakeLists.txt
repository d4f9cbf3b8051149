nybble_test(cache nybble_cache)

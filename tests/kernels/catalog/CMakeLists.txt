nybble_test(catalog nybble_catalog)

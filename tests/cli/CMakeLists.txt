nybble_test(cli nybble_cli)

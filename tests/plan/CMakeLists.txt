nybble_test(plan nybble_plan)

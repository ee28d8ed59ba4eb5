"""Finding benchmark items in training text.

An item (`items`, `item_sets`) offers several texts that a leak may hold (`candidates`). `statements` keeps those that
are specific to it, leaving out templates (`templates`) and stock question stems (`stems`). `indexing` writes the tables
of the `matchers` as an index, and a `detector` maps that and runs all matchers together. `benchmarks` has the tasks.
"""

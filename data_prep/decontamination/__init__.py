"""Finding benchmark items in training text.

An item (`items`) offers several texts that a leak may hold (`candidates`). `statements` keeps those that are specific
to it, leaving out templates (`templates`) and stock question stems (`stems`). The matchers (`exact`, `coverage`,
`code`, `paraphrase`) search for them, and `detector` runs all matchers together.
"""

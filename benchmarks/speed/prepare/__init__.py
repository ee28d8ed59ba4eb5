"""The benchmark rows of `midtrain prepare`."""

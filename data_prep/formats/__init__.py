"""One module for each family of input formats. `data_prep.readers` chooses among them."""

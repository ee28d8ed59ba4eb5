"""One module for each family of input formats. `data_prep.read.readers` chooses among them."""

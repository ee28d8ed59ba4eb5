"""`run --rehearse`: a recipe's whole graph in miniature."""

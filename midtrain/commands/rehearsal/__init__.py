"""`midtrain run --rehearse`: runs a recipe's whole graph in miniature, to find its mistakes before the real run."""

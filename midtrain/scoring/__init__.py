"""Scores of a recipe's models: the store that reads them, and the evaluator that computes them."""

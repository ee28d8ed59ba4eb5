"""Scores of a recipe's models: the store that reads them, the evaluator that computes them, and gates."""

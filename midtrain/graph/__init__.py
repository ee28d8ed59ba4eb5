"""The graph of a recipe's work, and the checks that come before it."""

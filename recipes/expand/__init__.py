"""Expansion of a recipe's stages and experiments into training runs and soups."""

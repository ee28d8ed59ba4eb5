"""The recipe's keys, as pydantic models: one module for each section."""

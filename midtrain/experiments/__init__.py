"""Judging experiments from their runs' scores."""

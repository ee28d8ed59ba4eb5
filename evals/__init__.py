"""Scoring models, the statistics that compare them, and the HTML report."""

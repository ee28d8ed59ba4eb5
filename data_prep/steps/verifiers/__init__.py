"""Source steps that check answers and code."""

"""Source steps that keep, drop or repeat whole documents."""

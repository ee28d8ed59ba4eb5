"""Held-out documents: choosing them, and keeping their copies out of every source's training shards."""

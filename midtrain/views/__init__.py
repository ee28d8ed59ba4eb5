"""Tables of plans, scores and decisions. They only read."""

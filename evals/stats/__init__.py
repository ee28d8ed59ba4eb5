"""Statistics on scores: intervals, verdicts and the fit of a mix."""

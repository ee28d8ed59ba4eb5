"""Statistics with no model and no workdir: intervals, the verdict's rule, the fit of a mix, and the test for salad."""

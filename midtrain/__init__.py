"""The command line, and the step graph that joins the rest."""

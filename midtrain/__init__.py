"""The command line, and the graph of nodes that joins the other packages."""

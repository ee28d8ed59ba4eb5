"""The kinds of node. Each module here has a function `build_nodes(scope)`, which `build_graph` finds and calls."""

"""The graph of all the work that a recipe asks for. `node.py` defines a node, and `nodes/` holds each kind."""

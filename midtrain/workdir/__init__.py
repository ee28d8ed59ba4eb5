"""A recipe's workdir: where things are, and what is recorded there."""

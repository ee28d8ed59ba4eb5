"""Held-out documents: choosing them, and keeping their copies out of every source's training shards.

`choice` picks them, and `index` makes those of all sources searchable. Each source is then searched in three passes:
`survey` finds shared text, `weights` tells a document's own text from boilerplate, and `copies` lists the drops.
"""

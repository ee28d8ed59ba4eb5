"""Held-out documents: choosing them, and keeping their copies out of every source's training shards.

`choice` picks them, and `index` makes those of all sources searchable. `search` then directs three passes over each
source: `survey` finds shared text, `weights` tells own text from boilerplate, and `copies` lists the drops.
The first survey of a part leaves a `sketch` of it, so that later ones read only what new held-out text may be in.
"""

"""Exact and near-duplicate detection, within a source and across sources.

`passes` lists the steps, each of which is done for every one of some `groups` of parts. The `signatures` of documents
(`minhash`) give `pairs` that share a key, and the similar ones among them are `candidates`. Their `verdicts` come from
aligning their `words` (`alignment`), to tell a copy from another question on the same passage (`differences`,
`line_kinds`). Last, each copy is listed with its original (`originals`). `kept_ids` follows originals that another
search drops.
"""

"""An external shuffle: the tasks of one pass send records to those of a later one, through the disk.

Each sender writes one file (`outbox`) of compressed blocks (`blocks`), and each receiver reads its share of every such
file, one at a time. `sorting` puts what it received in order, in bounded memory.
"""

"""The shortest way from JSON Lines to token ids: run_gigatoken.py TOKENIZER INPUT OUTPUT"""

import json
import sys

import awkward
import gigatoken

tokenizer = gigatoken.Tokenizer(sys.argv[1])
with open(sys.argv[2], encoding="utf-8") as lines, open(sys.argv[3], "wb") as output:  # noqa: PTH123
    while batch := lines.readlines(2 << 20):
        ids = tokenizer.encode_batch([json.loads(line)["text"] for line in batch], parallel=False)
        awkward.to_numpy(awkward.flatten(ids)).tofile(output)

"""An export's loss on GSM8K, by transformers alone: python benchmarks/transformers_loss.py EXPORT JSONL_GZ ITEMS"""

import gzip
import json
import sys
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN = 512
"""A longer item is scored in pieces of this length, each without the context before it."""

if __name__ == "__main__":
    folder, path, items = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    loss_sum = 0.0
    num_labels = 0
    with gzip.open(path) as lines, torch.no_grad():
        for line in islice(lines, int(items)):
            ids = [*tokenizer("{question}\n{answer}".format(**json.loads(line)))["input_ids"], tokenizer.eos_token_id]
            for piece in (piece for piece in torch.tensor([ids]).split(SEQ_LEN, dim=1) if piece.numel() > 1):
                loss_sum += model(piece, labels=piece).loss.item() * (piece.numel() - 1)
                num_labels += piece.numel() - 1
    print(f"{loss_sum / num_labels:.4f} over {num_labels:,} tokens in {model.dtype}")

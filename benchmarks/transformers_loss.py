"""An export's loss on GSM8K, by transformers alone: python benchmarks/transformers_loss.py EXPORT JSONL_GZ ITEMS"""

import gzip
import json
import sys
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PIECE = 512

if __name__ == "__main__":
    folder, path, items = sys.argv[1:]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0.0
    with gzip.open(path) as lines, torch.no_grad():
        for line in islice(lines, int(items)):
            ids = [*tokenizer("{question}\n{answer}".format(**json.loads(line)))["input_ids"], tokenizer.eos_token_id]
            for piece in (piece for piece in torch.tensor([ids]).split(PIECE, dim=1) if piece.numel() > 1):
                total += model(piece, labels=piece).loss.item() * (piece.numel() - 1)
                count += piece.numel() - 1
    print(f"{total / count:.4f} over {count:,.0f} tokens in {model.dtype}")

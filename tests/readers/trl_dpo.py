"""`trl_dpo.py FOLDER` runs TRL's DPOTrainer on the batches in FOLDER/request.json, and saves its losses and gradients.

TRL tokenizes the texts, collates them and computes the loss. This file imports nothing of midtrain.
"""

import json
import sys
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def main(folder):
    assert trl.__version__ == "1.21.0"
    request = json.loads((folder / "request.json").read_text())
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(request["reference"], pad_token="<|pad|>")
    config = trl.DPOConfig(
        output_dir=str(folder / "trl"), loss_type="sigmoid_norm", beta=5, use_cpu=True, bf16=False, report_to=[]
    )
    trainer = trl.DPOTrainer(
        model=load(request["policy"]),
        ref_model=load(request["reference"]),
        args=config,
        train_dataset=datasets.Dataset.from_list([row for batch in request["batches"] for row in batch]),
        processing_class=tokenizer,
    )
    model = trainer.model.train()
    examples = iter(trainer.train_dataset)
    for step, batch in enumerate(request["batches"], 1):
        model.zero_grad()
        loss = trainer.compute_loss(model, trainer.data_collator([next(examples) for _ in batch]))
        loss.backward()
        grads = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
        np.savez(folder / f"step-{step}.npz", loss=loss.item(), **grads)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

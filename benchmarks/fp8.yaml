# Does FP8 follow bf16? A small OLMo 3 is pretrained on novels, and then annealed twice on the same batches, with math
# mixed in. The pretraining is made in both precisions too. `python -m benchmarks.fp8` runs it, and compares the losses.
workdir: runs/fp8
base:
  init:
    model_type: olmo3
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 3
    max_position_embeddings: 128
    sliding_window: 64
tokenizer: {train: [novels, gsm8k], vocab: 2048}

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  gsm8k: {files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz", text: "{question}\n{answer}", license: MIT}

data: {holdout_tokens: 20K}

train: {seq_len: 128, batch_tokens: 1Ki, eval_every: false}

stages:
  pretrain-bf16: &pretrain
    tokens: 300Ki
    lr: {peak: 2e-3, warmup: 10%, decay: constant}
    mix: {novels: 1}
  pretrain-fp8: {<<: *pretrain, precision: fp8}
  anneal-bf16: &anneal
    from: pretrain-bf16
    tokens: 300Ki
    lr: {peak: 2e-3}
    mix: {novels: 0.5, gsm8k: 0.5}
  anneal-fp8: {<<: *anneal, precision: fp8}

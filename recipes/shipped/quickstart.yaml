# The whole job in miniature, with nothing to download: pretrain a tiny OLMo 3, anneal it twice on a rising share of
# math, average the two, and extend the context fourfold.
workdir: runs/quickstart

base:
  init:
    model_type: olmo3
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    sliding_window: 64
    max_position_embeddings: 128
    rope_theta: 10000
tokenizer: {train: [docs, code, math], vocab: 1024}

sources:
  docs: {files: "builtin:python_docs", bucket: anchor, max_epochs: 2}
  code: {files: "builtin:python_code", bucket: anchor}
  math: {files: "builtin:math"}

data:
  holdout_tokens: 5K

train:
  seq_len: 128
  batch_tokens: 2Ki
  micro_batch: 4
  precision: fp32

stages:
  pretrain:
    tokens: 400Ki
    lr: {peak: 3e-3, warmup: 10%, decay: constant}
    mix: {docs: 0.3, code: 0.7}
  anneal:
    from: pretrain
    tokens: 120Ki
    seeds: [1, 2]
    lr: {peak: 3e-3}
    mix:
      0%: {anchor: 0.9, math: 0.1}
      100%: {anchor: 0.5, math: 0.5}
  merged:
    soup: [anneal]
  long:
    from: merged
    tokens: 60Ki
    seq_len: 512
    micro_batch: 1
    lr: {peak: 5e-4, warmup: 10%}
    rope: {type: yarn, factor: 4}
    packing: best_fit
    mix: {anchor: 0.7, math: 0.3}

evals:
  math: {loss: math}
  general: {loss: [docs, code], guard: {tolerance: 0.1}}

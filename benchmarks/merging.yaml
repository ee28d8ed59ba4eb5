# Can soups stand in for training? A small model is pretrained at a constant rate on five sources. Twelve mixes are then
# trained from it and also merged, and its last checkpoints are merged in place of a decay.
# `python -m benchmarks.merging` runs it. docs/results.md says what MIDTRAIN_DATA holds.
workdir: runs/merging
base:
  init:
    model_type: olmo2
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 3
    max_position_embeddings: 128
    tie_word_embeddings: true
tokenizer: {train: [novels, gsm8k, stdlib, wikitext, textbook], vocab: 2048}

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  gsm8k: {files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz", text: "{question}\n{answer}", license: MIT}
  stdlib: {files: "builtin:python_code", license: PSF-2.0}
  wikitext: {files: "${MIDTRAIN_DATA}/corpus/wikitext2_articles.jsonl.gz", license: CC-BY-SA-3.0}
  textbook: {files: "${MIDTRAIN_DATA}/corpus/textbook_d2l_en.jsonl.gz", license: CC-BY-SA-4.0}

data: {holdout_tokens: 6K}

train:
  seq_len: 128
  batch_tokens: 2Ki
  micro_batch: 16
  precision: fp32
  eval_every: false
  lr: {peak: 2e-3}

stages:
  pretrain:
    tokens: 1Mi
    lr: {peak: 3e-3, warmup: 5%, decay: constant}
    mix: &pretraining {novels: 0.8, gsm8k: 0.05, stdlib: 0.05, wikitext: 0.05, textbook: 0.05}
    save_every: 16 steps
    keep_checkpoints: 8

  # `mix1` to `mix12` are drawn by a hash of their numbers, so both stages have the same twelve.
  trained:
    fit_mix: {anchor: novels, candidates: &candidates [gsm8k, stdlib, wikitext, textbook], for_tokens: 192Ki, runs: 13}
    from: pretrain
    tokens: 192Ki
  merged:
    fit_mix: {method: merge, anchor: novels, candidates: *candidates, for_tokens: 192Ki, runs: 13}
    from: pretrain
    tokens: 128Ki

  decay: {from: pretrain@step-400, tokens: 224Ki, mix: *pretraining, lr: {peak: 3e-3, warmup: 0}}
  tail: {soup: [pretrain], last: 8, weights: linear_decay}
  mean: {soup: [pretrain], last: 8}

evals:
  math:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_test.jsonl.gz", text: "{question}\n{answer}"}]
    limit: 30
  code:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/humaneval.jsonl.gz", text: "{prompt}{canonical_solution}"}]
    limit: 20
  wikipedia: {loss: [wikitext]}
  science: {loss: [textbook]}
  general: {loss: [novels], guard: {tolerance: 0.25}}

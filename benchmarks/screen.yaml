# Do experiments reach the right decisions? A small model, pretrained mostly on novels, screens a useful source and two
# kinds of word salad for math, and fits a mix for math and code. Another, which has seen only novels, screens them too.
# docs/results.md has the commands, and says what MIDTRAIN_DATA holds.
workdir: runs/screen
base:
  init:
    model_type: olmo2
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 3
    max_position_embeddings: 128
    tie_word_embeddings: true
tokenizer: {train: [novels, gsm8k, stdlib], vocab: 2048}

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  gsm8k:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    prompt: "{question}\n"
    text: "{answer}"
    bucket: math
    license: MIT
  shuffled:
    files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz"
    steps: [python: {file: benchmarks/shuffle_words.py, function: shuffle_words}]
    bucket: math
    license: CC-BY-4.0
  salad:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    text: "{question}\n{answer}"
    steps: [python: {file: benchmarks/shuffle_words.py, function: shuffle_words}]
    bucket: math
    license: MIT
  stdlib: {files: "builtin:python_code", bucket: code, license: PSF-2.0}

data: {holdout_tokens: 20K}

train:
  seq_len: 128
  batch_tokens: 2Ki
  micro_batch: 16
  lr: {peak: 2e-3}

stages:
  pretrain:
    tokens: 1M
    lr: {peak: 3e-3, warmup: 5%, decay: constant}
    mix: {novels: 0.9, gsm8k: 0.05, stdlib: 0.05}
  screen:
    microanneal: {anchor: novels, candidates: [gsm8k, shuffled, salad]}
    from: pretrain
    tokens: 60K
    seeds: [1, 2, 3]
  novels_only:
    tokens: 500K
    lr: {peak: 3e-3, warmup: 5%, decay: constant}
    mix: {novels: 1}
  novels_only_screen:
    microanneal: {anchor: novels, candidates: [gsm8k, shuffled, salad]}
    from: novels_only
    tokens: 60K
    seeds: [1, 2, 3]
  search:
    fit_mix: {anchor: novels, candidates: [gsm8k, shuffled, stdlib], for_tokens: 200K, min_anchor: 0.25, runs: 10}
    from: pretrain
    tokens: 100K
  trial:
    integration:
      mixes:
        uniform: {gsm8k: 0.25, novels: 0.25, shuffled: 0.25, stdlib: 0.25}
        proposed: {gsm8k: 0.511135, novels: 0.25, stdlib: 0.238865}   # From stages/search/proposal.yaml.
      objective: {math: 1, code: 1}
    from: pretrain
    tokens: 200K
    seeds: [1, 2, 3]

evals:
  math:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_test.jsonl.gz", text: "{question}\n{answer}"}]
    limit: 100
  code:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/humaneval.jsonl.gz", text: "{prompt}{canonical_solution}"}]
    limit: 60
  general: {loss: [novels], limit: 3, guard: {tolerance: 0.25}}

# The Bridges study at a size for one CPU core: docs/bridges.md has its results. Novels stand for C4, and Python's
# standard library for StarCoder. Every number here is ours. docs/results.md says what MIDTRAIN_DATA holds.
workdir: runs/bridges-small
base:
  init:
    model_type: llama
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 3
    max_position_embeddings: 128
    tie_word_embeddings: true
tokenizer: {train: [novels, stdlib, problems, textbook, wiki], vocab: 2048}

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  stdlib: {files: "builtin:python_code", license: PSF-2.0}
  problems:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    text: "{question}\n{answer}"
    steps: [sample: {share: 70%}]
    license: MIT
  textbook: {files: "${MIDTRAIN_DATA}/corpus/textbook_d2l_en.jsonl.gz", license: CC-BY-SA-4.0}
  wiki: {files: "${MIDTRAIN_DATA}/corpus/wikitext2_articles.jsonl.gz", license: CC-BY-SA-3.0}
  # For SFT only. Neither shares a document with the sources above.
  packages: {files: "builtin:python_packages", license: PSF-2.0}
  solutions:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    prompt: "{question}\n"
    text: "{answer}"
    steps: [sample: {skip: 70%, share: 30%}]
    license: MIT

data: {holdout_tokens: 8K}

train: {seq_len: 128, batch_tokens: 2Ki, micro_batch: 16}

stages:
  pretrain:
    tokens: 600Ki
    seeds: [1, 2, 3]
    lr: {peak: 3e-3, warmup: 10%, decay: cosine, final: 1e-5}
    mix: {novels: 1}
  # A quarter from 20% on is as many tokens as everything from 80% on.
  sources:
    from: pretrain
    sweep: {data: [stdlib, problems, textbook, wiki], starts: 20%, shares: 25%, pure_from: 80%}
  timing:
    from: pretrain
    sweep: {data: stdlib, starts: [20%, 50%, 80%], shares: [25%, 75%], targets: code}
    judge_after: code-sft
  code-sft:
    from: sources
    sft: {data: packages, gradient_sequences: 16}
    mask_prompts: false
    tokens: 40Ki
    lr: {peak: 1e-3}
  math-sft:
    from: sources
    sft: {data: solutions, gradient_sequences: 16}
    tokens: 40Ki
    lr: {peak: 1e-3}

evals:
  code:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/humaneval.jsonl.gz", text: "{prompt}{canonical_solution}"}]
    limit: 60
  math:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_test.jsonl.gz", prompt: "{question}\n", text: "{answer}"}]
    limit: 60
  general: {loss: novels, guard: {tolerance: 0.1}}

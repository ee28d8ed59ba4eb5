# Llama 3's order (arXiv 2407.21783, section 3.4): the context grows from 8K to 128K in six stages and 800B tokens, each
# gated on the recovery of short-context loss and on needle retrieval. Then come a short anneal on the best data and
# an average of its checkpoints. Meta did this at 405B, and released neither data nor mix: bring your own.
# Ours: the base, the lengths in between, each stage's tokens, the rate, the batch, the shares, and the four checkpoints.
base: {path: meta-llama/Meta-Llama-3-8B, shape: llama3-8b}

sources:
  web: {files: "data/web/*.jsonl*", bucket: anchor}
  books: {files: "data/long/*.jsonl*", steps: [length: {min: 8Ki}]}
  best: {files: "data/best/*.jsonl*"}

train:
  batch_tokens: 12Mi
  lr: {peak: 3e-5, decay: constant}
  packing: best_fit
  parallel: {tensor: 8}
  recompute: true

stages:
  to16k: &grow
    tokens: 100B
    seq_len: 16Ki
    lr: {warmup: 100 steps}
    rope: {type: llama3, factor: 8}
    gate: {short_loss: 0.02, retrieval: 1.0}
    mix: {web: 0.7, books: 0.3}
  to32k: {<<: *grow, from: to16k, seq_len: 32Ki}
  to48k: {<<: *grow, from: to32k, seq_len: 48Ki}
  to64k: {<<: *grow, from: to48k, seq_len: 64Ki}
  to96k: {<<: *grow, from: to64k, seq_len: 96Ki, tokens: 200B}
  to128k: {<<: *grow, from: to96k, seq_len: 128Ki, tokens: 200B}
  anneal:
    from: to128k
    tokens: 40M                  # As the report prints it.
    seq_len: 128Ki
    batch_tokens: 2Mi
    lr: {decay: linear}
    save_every: 4 steps
    mix: {web: 0.4, books: 0.2, best: 0.4}
  final: {soup: [anneal], last: 4}

evals:
  long: {probes: {lengths: [8Ki, 128Ki], tasks: [needle, multi_needle]}}
  general: {loss: web, guard: {tolerance: 0.05}}

slurm: {nodes: 16, gpus_per_node: 8}

# Phi-3.5's method (arXiv 2404.14219, section 4) on Phi-3.5-mini: mid-training on multilingual and long text, with a mixed
# context window, under the model's own LongRoPE. A document of up to 4K tokens gets its short factors, and a longer one
# its long factors. Microsoft released neither data nor mix: bring your own. It released only the instruction-tuned
# model, so tune the result again. On a base without LongRoPE, give `long` the key rope: {type: longrope, factor: 32}.
# Ours: the two stages, and every budget, rate, share and threshold.
base: {path: microsoft/Phi-3.5-mini-instruct, shape: phi35-mini}

sources:
  web: {files: "data/web/*.jsonl*", bucket: anchor, max_tokens: 40B}
  languages: {files: "data/multilingual/*.jsonl*", bucket: multilingual}
  books: {files: "data/long/*.jsonl*", steps: [length: {min: 8Ki}, gzip_ratio]}

train:
  batch_tokens: 4Mi
  parallel: {tensor: 2}

stages:
  languages:
    tokens: 50B
    seq_len: 4Ki
    lr: {peak: 6e-5, warmup: 200 steps, decay: constant}
    mix:
      0%: {web: 0.9, languages: 0.1}
      20%: {web: 0.6, languages: 0.4}
    gate:                        # Twice the guard's tolerance, since this stage ends at its peak rate.
      scores: [{heldout: languages, min_gain: 0}, {heldout: web, tolerance: 0.1}]
  long:
    from: languages
    tokens: 10B
    seq_len: 128Ki
    lr: {peak: 6e-5, warmup: 50 steps}
    short_context: {share: 0.4, seq_len: 4Ki}
    packing: best_fit
    parallel: {context: 8}
    recompute: true
    mix: {web: 0.3, languages: 0.2, books: 0.5}

evals:
  multilingual: {suite: multilingual}
  long:
    by_position: {text: books, length: 32Ki, cut_to: 4Ki}
    probes: {lengths: [4Ki, 128Ki], tasks: [needle]}
  general: {loss: web, guard: {tolerance: 0.05}}

slurm: {nodes: 16, gpus_per_node: 8}

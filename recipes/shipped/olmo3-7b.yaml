# OLMo 3 7B's stages 2 and 3 (arXiv 2512.13961, tables 5, 11 and 35; allenai/OLMo-core, src/scripts/official/OLMo3).
# docs/olmo3.md leads from an empty cluster account to this run.
# Base: the OLMo-core checkpoint at the end of stage 1, with Adam's moments. The URL is the one that AI2 lists.
# Data: AI2's Dolma 3 Dolmino and Longmino mixes. Documents that AI2 has since redacted are dropped.
# Not confirmed on the hub itself: Dolmino's revision and all folder names, which are as other users give them.
# No revision of Longmino is known, so `fetch` pins the current one. A pattern that matches nothing is an error.
# Ours: the evaluations and the layout. AI2 cut off documents over 64K tokens, and midtrain splits them. AI2 ran
# stage 3 in FP8. For that, set stages.long.precision to fp8, which is AI2's FP8 recipe and has not run on a GPU.
base: {path: "https://olmo-checkpoints.org/ai2-llm/Olmo-3-1025-7B/stage1/step1413814/", shape: olmo3-7b}
tokenizer: allenai/Olmo-3-1025-7B

train:
  seq_len: 8192
  batch_tokens: 2Mi
  lr: {peak: 2.0712e-4}
  optimizer: {state: keep, skip_step: true}
  mask_documents: false
  parallel: {tensor: 2}

stages:
  midtrain:
    tokens: 100B
    mix:
      tinymath-mind: 0.9
      tinymath-pot: 0.24
      cranemath: 5.63
      megamatt: 1.73
      dolmino-math: 10.7
      stackedu-fim: 10.0
      cranecode: 10.0
      reddit-flashcards: 5.9
      wiki-rcqa: 3.0
      nemotron-qa: 5.0
      math-meta-reasoning: 0.38
      code-meta-reasoning: 0.46
      program-verifiable: 0.16
      omr-fullthoughts: 0.85
      qwq: 1.87
      general-reasoning: 1.87
      gemini: 0.25
      llama-nemotron: 1.25
      openthoughts2: 1.25
      tulu3-sft: 1.1
      flan: 5.0
      olmocr-hq: 5.0
      stem-crawl: 5.0
      common-crawl-hq: 22.5
    gate:                        # Ours: `long` waits until this stage has kept its web loss, and has not lost in math.
      guards: true
      scores: [{capability: math, min_gain: 0}]
  long:
    from: midtrain
    tokens: 50B
    seq_len: 64Ki
    batch_tokens: 4Mi
    lr: {warmup: 200 steps}
    rope: {type: yarn, factor: 8}
    packing: best_fit
    mask_documents: true
    parallel: {context: 8}
    slurm: {nodes: 32}
    mix:                         # The six buckets are Dolmino's 66.1%.
      math: 12.69
      code: 13.21
      qa: 9.18
      thinking: 5.51
      format: 4.03
      anchor: 21.47
      pdf-8k-16k: 4.55
      pdf-16k-32k: 3.70
      pdf-32k-64k: 9.63
      cwe-32k-64k: 3.88
      rex-32k-64k: 12.2

evals:
  math: {suite: math}
  code: {suite: code}
  qa: {suite: qa}
  long: {probes: {lengths: [8Ki, 64Ki]}}
  general: {loss: common-crawl-hq, guard: {tolerance: 0.05}}

slurm: {nodes: 16, gpus_per_node: 8}

sources:                         # Stage 3 reads a third of Dolmino again. max_epochs also allows for redacted PDFs.
  tinymath-mind:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/tinymath-mind/*.jsonl.zst"
    bucket: math
    max_epochs: 2
  tinymath-pot:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/tinymath-pot/*.jsonl.zst"
    bucket: math
    max_epochs: 2
  cranemath:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/cranemath/*.jsonl.zst"
    bucket: math
    max_epochs: 2
  megamatt:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/megamatt/*.jsonl.zst"
    bucket: math
    max_epochs: 2
  dolmino-math:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/dolmino-math/*.jsonl.zst"
    bucket: math
    max_epochs: 2
  stackedu-fim:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/stack_edu-fim_*/*.jsonl.zst"
    bucket: code
    max_epochs: 2
    special_tokens: ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
  cranecode:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/cranecode/*.jsonl.zst"
    bucket: code
    max_epochs: 2
  reddit-flashcards:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/reddit_to_flashcards/*.jsonl.zst"
    bucket: qa
    max_epochs: 2
  wiki-rcqa:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/wiki_to_rcqa-part*/*.jsonl.zst"
    bucket: qa
    max_epochs: 2
  nemotron-qa:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/nemotron-synth-qa/*.jsonl.zst"
    bucket: qa
    max_epochs: 2
  math-meta-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/math-meta-reasoning/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  code-meta-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/code-meta-reasoning/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  program-verifiable:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/program_verifiable/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  omr-fullthoughts:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/omr-rewrite-fullthoughts/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  qwq:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/qwq-reasoning-traces/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  general-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/general_reasoning_mix/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  gemini:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/gemini-reasoning-traces/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  llama-nemotron:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/llama_nemotron-reasoning-traces/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  openthoughts2:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/openthoughts2-reasoning-traces/*.jsonl.zst"
    bucket: thinking
    max_epochs: 2
    reasoning: true
  tulu3-sft:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/tulu-3-sft/*.jsonl.zst"
    bucket: format
    max_epochs: 2
  flan:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/dolmino_1-flan/*.jsonl.zst"
    bucket: format
    max_epochs: 2
  olmocr-hq:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/olmocr_science_pdfs-high_quality-*/*.jsonl.zst"
    bucket: anchor
    max_epochs: 3
  stem-crawl:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/stem-heavy-crawl/*.jsonl.zst"
    bucket: anchor
    max_epochs: 2
  common-crawl-hq:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1025@f23942ae8a8114af6e992efe8188ce8c531acd16/data/common_crawl-high-quality_*/*.jsonl.zst"
    bucket: anchor
    max_epochs: 2
  pdf-8k-16k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-50B-1025/data/olmocr_science_pdfs-high_quality-*2e13/*.jsonl.zst"
    max_epochs: 2
  pdf-16k-32k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-50B-1025/data/olmocr_science_pdfs-high_quality-*2e14/*.jsonl.zst"
    max_epochs: 2
  pdf-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-50B-1025/data/olmocr_science_pdfs-high_quality-*2e15/*.jsonl.zst"
    max_epochs: 2
  cwe-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-50B-1025/data/lc_synth-cwe_s2pdf/*.jsonl.zst"
    max_epochs: 2
  rex-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-50B-1025/data/lc_synth-yake_s2pdf/*.jsonl.zst"
    max_epochs: 2

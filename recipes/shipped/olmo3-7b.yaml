# OLMo 3 7B's stages 2 and 3 (arXiv 2512.13961, tables 5, 11 and 35; allenai/OLMo-core, src/scripts/official/OLMo3).
# Base: the OLMo-core checkpoint at the end of stage 1, which holds Adam's moments.
# Data: AI2's Dolma 3 Dolmino and Longmino mixes, from the Hugging Face hub. Link each source's files into the folder
# named here. Stage 3 reads part of Dolmino again, hence max_epochs.
# Ours: the evaluations and the layout. AI2 cut off documents over 64K tokens, and midtrain splits them.
base: {path: /checkpoints/Olmo-3-1025-7B/stage1/step1413814, shape: olmo3-7b}
tokenizer: allenai/Olmo-3-1025-7B

train:
  seq_len: 8192
  batch_tokens: 2Mi
  lr: {peak: 2.0712e-4}
  optimizer: {state: keep, skip_step: true}
  mask_documents: false
  parallel: {tensor: 2}

sources:
  tinymath-mind: {files: "data/dolmino3/tinymath-mind/**/*.jsonl*", bucket: math, max_epochs: 2}
  tinymath-pot: {files: "data/dolmino3/tinymath-pot/**/*.jsonl*", bucket: math, max_epochs: 2}
  cranemath: {files: "data/dolmino3/cranemath/**/*.jsonl*", bucket: math, max_epochs: 2}
  megamatt: {files: "data/dolmino3/megamatt/**/*.jsonl*", bucket: math, max_epochs: 2}
  dolmino-math: {files: "data/dolmino3/dolmino-math/**/*.jsonl*", bucket: math, max_epochs: 2}
  stackedu-fim: {files: "data/dolmino3/stackedu-fim/**/*.jsonl*", bucket: code, max_epochs: 2}
  cranecode: {files: "data/dolmino3/cranecode/**/*.jsonl*", bucket: code, max_epochs: 2}
  reddit-flashcards: {files: "data/dolmino3/reddit-flashcards/**/*.jsonl*", bucket: qa, max_epochs: 2}
  wiki-rcqa: {files: "data/dolmino3/wiki-rcqa/**/*.jsonl*", bucket: qa, max_epochs: 2}
  nemotron-qa: {files: "data/dolmino3/nemotron-qa/**/*.jsonl*", bucket: qa, max_epochs: 2}
  math-meta-reasoning: {files: "data/dolmino3/math-meta-reasoning/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  code-meta-reasoning: {files: "data/dolmino3/code-meta-reasoning/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  program-verifiable: {files: "data/dolmino3/program-verifiable/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  omr-fullthoughts: {files: "data/dolmino3/omr-fullthoughts/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  qwq: {files: "data/dolmino3/qwq/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  general-reasoning: {files: "data/dolmino3/general-reasoning/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  gemini: {files: "data/dolmino3/gemini/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  llama-nemotron: {files: "data/dolmino3/llama-nemotron/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  openthoughts2: {files: "data/dolmino3/openthoughts2/**/*.jsonl*", bucket: thinking, max_epochs: 2, reasoning: true}
  tulu3-sft: {files: "data/dolmino3/tulu3-sft/**/*.jsonl*", bucket: format, max_epochs: 2}
  flan: {files: "data/dolmino3/flan/**/*.jsonl*", bucket: format, max_epochs: 2}
  olmocr-hq: {files: "data/dolmino3/olmocr-hq/**/*.jsonl*", bucket: anchor, max_epochs: 2}
  stem-crawl: {files: "data/dolmino3/stem-crawl/**/*.jsonl*", bucket: anchor, max_epochs: 2}
  common-crawl-hq: {files: "data/dolmino3/common-crawl-hq/**/*.jsonl*", bucket: anchor, max_epochs: 2}
  pdf-8k-16k: {files: "data/longmino/pdf-8k-16k/**/*.jsonl*", max_epochs: 1.1}
  pdf-16k-32k: {files: "data/longmino/pdf-16k-32k/**/*.jsonl*", max_epochs: 1.1}
  pdf-32k-64k: {files: "data/longmino/pdf-32k-64k/**/*.jsonl*", max_epochs: 1.1}
  cwe-32k-64k: {files: "data/longmino/cwe-32k-64k/**/*.jsonl*", max_epochs: 1.1}
  rex-32k-64k: {files: "data/longmino/rex-32k-64k/**/*.jsonl*", max_epochs: 1.1}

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
  long:
    from: midtrain
    tokens: 50B
    seq_len: 64Ki
    batch_tokens: 4Mi
    lr: {warmup: 200 steps}
    rope: {type: yarn, factor: 8}
    packing: best_fit
    mask_documents: true
    precision: fp8               # Needs Transformer Engine.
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

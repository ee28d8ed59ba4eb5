# OLMo 3 32B: two anneals and their mean, then 100B long tokens and the mean of steps 10,000, 11,000 and 11,921.
# Data: the later editions of Dolmino and Longmino, with the same shares. Stage 3 reads two thirds of Dolmino again.
# Not confirmed on the hub itself: the revisions and folder names, which are as other users give them. They list no
# folders for the QwQ, Gemini, Llama Nemotron and OpenThoughts2 traces, so we take general_reasoning_mix to hold them.
# Ours: the seeds and the layout. AI2 drew Dolmino anew for the second anneal, and here both read the first draw.
extends: olmo3-7b
base: {path: "https://olmo-checkpoints.org/ai2-llm/stego32-highlr-filter3/step656000/", shape: olmo3-32b}
tokenizer: allenai/Olmo-3-1125-32B
train: {batch_tokens: 4Mi, instance_filter: true, parallel: {tensor: 8}}

stages:
  midtrain:
    seeds: [1, 2]
    gate: null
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
      general-reasoning: 6.49
      tulu3-sft: 1.1
      flan: 5.0
      olmocr-hq: 5.0
      stem-crawl: 5.0
      common-crawl-hq: 22.5
  merged:
    soup: [midtrain]
    gate: {guards: true, scores: [{capability: math, min_gain: 0}]}   # Ours, as in olmo3-7b.
  long:
    from: merged
    tokens: 100B
    batch_tokens: 8Mi
    parallel: {context: 1}
    recompute: true
    slurm: {nodes: 64}
  final: {soup: [long, long@92.27%, long@83.88%]}

slurm: {nodes: 64}

sources:
  tinymath-mind:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-tinymath-mind/*.jsonl.zst"
  tinymath-pot:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-tinymath-pot/*.jsonl.zst"
  cranemath:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-cranemath/*.jsonl.zst"
  megamatt:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-megamatt/*.jsonl.zst"
  dolmino-math:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-dolmino-math/*.jsonl.zst"
  stackedu-fim:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-stack_edu-fim_*/*.jsonl.zst"
  cranecode:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-cranecode/*.jsonl.zst"
  reddit-flashcards:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-reddit_to_flashcards/*.jsonl.zst"
  wiki-rcqa:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-wiki_to_rcqa-part*/*.jsonl.zst"
  nemotron-qa:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-nemotron-synth-qa/*.jsonl.zst"
  math-meta-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-math-meta-reasoning/*.jsonl.zst"
  code-meta-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-code-meta-reasoning/*.jsonl.zst"
  program-verifiable:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-program_verifiable/*.jsonl.zst"
  omr-fullthoughts:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-omr-rewrite-fullthoughts/*.jsonl.zst"
  qwq: null
  general-reasoning:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-general_reasoning_mix/*.jsonl.zst"
  gemini: null
  llama-nemotron: null
  openthoughts2: null
  tulu3-sft:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-tulu-3-sft/*.jsonl.zst"
  flan:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-dolmino_1-flan/*.jsonl.zst"
  olmocr-hq:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-olmocr_science_pdfs-high_quality-*/*.jsonl.zst"
  stem-crawl:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-stem-heavy-crawl/*.jsonl.zst"
  common-crawl-hq:
    files: "hf://datasets/allenai/dolma3_dolmino_mix-100B-1125@f23aa129fda8335ba9760057bcc1f0c02f3d068b/data/ingredient1-common_crawl-high-quality_*/*.jsonl.zst"
  pdf-8k-16k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-100B-1125@28fea4330d8f8e27221010d42c4bc53ba9ec3236/data/olmocr_science_pdfs-high_quality-*2e13/*.jsonl.zst"
  pdf-16k-32k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-100B-1125@28fea4330d8f8e27221010d42c4bc53ba9ec3236/data/olmocr_science_pdfs-high_quality-*2e14/*.jsonl.zst"
  pdf-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-100B-1125@28fea4330d8f8e27221010d42c4bc53ba9ec3236/data/olmocr_science_pdfs-high_quality-*2e15/*.jsonl.zst"
  cwe-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-100B-1125@28fea4330d8f8e27221010d42c4bc53ba9ec3236/data/lc_synth-cwe_s2pdf/*.jsonl.zst"
  rex-32k-64k:
    files: "hf://datasets/allenai/dolma3_longmino_mix-100B-1125@28fea4330d8f8e27221010d42c4bc53ba9ec3236/data/lc_synth-rex_s2pdf/*.jsonl.zst"

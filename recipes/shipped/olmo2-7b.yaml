# OLMo 2 7B's stage 2: three anneals on Dolmino, and their mean (allenai/OLMo, configs/official-1124).
# Data: hf download allenai/dolmino-mix-1124 --repo-type dataset --local-dir data/dolmino-mix-1124
# That is the whole pool, of which the mix reads each source's published share. max_tokens prepares a little more.
# Ours: AI2 kept Adam's moments, which its Hugging Face checkpoint lacks, so they start fresh here, with a warmup.
# The evaluations and the layout are ours too.
base: {path: allenai/OLMo-2-1124-7B@stage1-step928646-tokens3896B, shape: olmo2-7b}

sources:                         # The mix reads the smaller ones whole. A little is held out, hence max_epochs: 1.1.
  dclm: {files: "data/dolmino-mix-1124/data/dclm/**/*.json*", bucket: anchor, max_tokens: 26B}
  dolmino-math: {files: "data/dolmino-mix-1124/data/math/**/*.json*", bucket: math, max_epochs: 1.1}
  flan: {files: "data/dolmino-mix-1124/data/flan/**/*.json*", instruction: true, max_epochs: 1.1}
  wiki: {files: "data/dolmino-mix-1124/data/wiki/**/*.json*", max_epochs: 1.1}
  pes2o: {files: "data/dolmino-mix-1124/data/pes2o/**/*.json*", max_tokens: 3.5B}
  stackexchange: {files: "data/dolmino-mix-1124/data/stackexchange/**/*.json*", max_epochs: 1.1}

train:
  seq_len: 4096
  batch_tokens: 4Mi
  lr: {peak: 6.1499e-5, warmup: 100 steps}
  mask_documents: false
  instance_filter: true
  parallel: {tensor: 2}

stages:
  anneal:
    tokens: 50B
    seeds: [42, 42069, 666]
    mix: {dclm: 47.2, dolmino-math: 20.8, flan: 16.6, wiki: 7.11, pes2o: 5.85, stackexchange: 2.45}
  merged:
    soup: [anneal]

evals:
  math: {tasks: gsm8k}
  knowledge: {tasks: {task: mmlu, num_fewshot: 5}}
  general: {loss: dclm, guard: {tolerance: 0.05}}

slurm: {nodes: 16, gpus_per_node: 8}

# OLMo 2 13B: three anneals of 100B tokens and one of 300B, and the mean of all four.
# Ours: the seeds, and 7B's shares in both. At that length they repeat the smaller sources up to seven times.
extends: olmo2-7b
base: {path: allenai/OLMo-2-1124-13B@stage1-step596057-tokens5001B, shape: olmo2-13b}
sources:
  dclm: {max_tokens: 155B}
  pes2o: {max_tokens: 20B}
  dolmino-math: {max_epochs: 7}
  flan: {max_epochs: 7}
  wiki: {max_epochs: 7}
  stackexchange: {max_epochs: 7}
train: {batch_tokens: 8Mi, lr: {peak: 9e-5}, instance_filter: false, parallel: {tensor: 4}}
stages:
  anneal: {tokens: 100B}
  longer:
    tokens: 300B
    mix: {dclm: 47.2, dolmino-math: 20.8, flan: 16.6, wiki: 7.11, pes2o: 5.85, stackexchange: 2.45}
  merged: {soup: [anneal, longer]}
slurm: {nodes: 32}

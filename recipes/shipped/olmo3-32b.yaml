# OLMo 3 32B: two anneals and their mean, then 100B long tokens and the mean of steps 10,000, 11,000 and 11,921.
# Ours: the seeds and the layout. Longmino's 100B edition has the same shares, and reads two thirds of Dolmino again.
extends: olmo3-7b
base: {path: /checkpoints/Olmo-3-1125-32B/stage1/step656000, shape: olmo3-32b}
tokenizer: allenai/Olmo-3-1125-32B
train: {batch_tokens: 4Mi, instance_filter: true, parallel: {tensor: 8}}
stages:
  midtrain: {seeds: [1, 2]}
  merged: {soup: [midtrain]}
  long:
    from: merged
    tokens: 100B
    batch_tokens: 8Mi
    precision: bf16
    parallel: {context: 1}
    recompute: true
    slurm: {nodes: 64}
  final: {soup: [long, long@92.27%, long@83.88%]}
slurm: {nodes: 64}

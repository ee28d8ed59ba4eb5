# OLMo 2 32B (allenai/OLMo-core, src/scripts/official/OLMo2): two anneals of 100B tokens, one of 300B, and their mean.
# Ours: the learning rate, which AI2's script reads from its checkpoint; and a soup of the three runs that AI2 lists,
# where other accounts say four. AI2 used a later edition of Dolmino.
extends: olmo2-13b
base: {path: allenai/OLMo-2-0325-32B@stage1-step721901-tokens6056B, shape: olmo2-32b}
train: {lr: {peak: 6e-5}, optimizer: {skip_step: true}, parallel: {tensor: 8}}
stages:
  anneal: {seeds: [1110, 2662]}
  longer: {seeds: [2662]}
slurm: {nodes: 64}

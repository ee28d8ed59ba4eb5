# OLMo 2 1B (allenai/OLMo, configs/official-0425): three anneals, and no soup. Ours: the seeds, and 7B's shares.
extends: olmo2-7b
base: {path: allenai/OLMo-2-0425-1B@stage1-step1907359-tokens4001B, shape: olmo2-1b}
train: {batch_tokens: 2Mi, lr: {peak: 7.4487e-5}, parallel: {tensor: 1}, micro_batch: 4}
stages: {merged: null}
slurm: {nodes: 4}

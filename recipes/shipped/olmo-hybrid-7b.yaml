# Olmo Hybrid 7B: two anneals and their mean, then 100B tokens at 64K without RoPE (allenai/OLMo-core,
# src/scripts/official/OLMo-hybrid). docs/hybrid.md has what this family needs: install flash-linear-attention first.
# Base: the OLMo-core checkpoint at the end of stage 1, with Adam's moments. The URL is the one that AI2 lists.
# Data: the mixes of OLMo 3 32B, which AI2 used again. Their names are not confirmed: see olmo3-32b.
# Ours: the evaluations, the gate and the layout. AI2 drew Dolmino anew for each seed, and here both read the first
# draw. It masked documents in about the first 1,500 steps of stage 3, and skipped 15 of those. Its script masks none.
extends: olmo3-32b
base: {path: "https://olmo-checkpoints.org/ai2-llm/Olmo-Hybrid-7B/stage1/step1414078/", shape: olmo-hybrid-7b}
tokenizer: allenai/Olmo-Hybrid-7B
train: {parallel: {tensor: 2}}   # It has 30 heads, so tensor x context is at most 2 here.

stages:
  midtrain: {seeds: [1337, 683]}
  long:
    batch_tokens: 4Mi
    rope: {type: none}
    mask_documents: false
    parallel: {tensor: 1, context: 2}
    slurm: {nodes: 16}
  final: null

slurm: {nodes: 16}

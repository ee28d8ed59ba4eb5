# The same microanneal, on a real base.
extends: screen.yaml
workdir: runs/screen-smollm2
base: HuggingFaceTB/SmolLM2-135M
tokenizer: null
sources: {stdlib: null}
data: {holdout_tokens: 2K}
train: {seq_len: 256, batch_tokens: 1Ki, micro_batch: 4, lr: {peak: 1e-4, warmup: 0}}
stages:
  pretrain: null
  search: null
  trial: null
  screen: {from: base, tokens: 8Ki}
evals:
  math: {limit: 30}
  code: null
  general: {guard: {tolerance: 0.05}, limit: null}

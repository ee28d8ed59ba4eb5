# GSM8K and shuffled novels, screened on a real base.
extends: screen.yaml
workdir: runs/screen-smollm2
base: HuggingFaceTB/SmolLM2-135M
tokenizer: null
sources: {stdlib: null, salad: null}
data: {holdout_tokens: 2K}
train: {seq_len: 256, batch_tokens: 1Ki, micro_batch: 4, lr: {peak: 1e-4, warmup: 0}}
stages:
  pretrain: null
  novels_only: null
  novels_only_screen: null
  search: null
  trial: null
  screen: {microanneal: {candidates: [gsm8k, shuffled]}, from: base, tokens: 8Ki}
evals:
  math: {limit: 30}
  code: null
  general: {guard: {tolerance: 0.05}, limit: null}

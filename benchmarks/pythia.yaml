# A published GPT-NeoX, mid-trained for ten steps on one CPU core. docs/results.md has its table, and says what
# MIDTRAIN_DATA holds.
workdir: runs/pythia
base: EleutherAI/pythia-70m

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  gsm8k:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    text: "{question}\n{answer}"
    bucket: math
    license: MIT

data: {holdout_tokens: 2K}

train:
  seq_len: 512
  batch_tokens: 1Ki
  precision: fp32                # Its logits are near 1,000, which neither bf16 nor z-loss bears.
  z_loss: 0
  optimizer: {weight_decay: 0.01, no_decay: [norms, biases]}

stages:
  anneal:
    tokens: 10Ki
    lr: {peak: 3e-5, warmup: 2 steps}
    mix: {novels: 0.5, gsm8k: 0.5}

evals:
  math:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_test.jsonl.gz", text: "{question}\n{answer}"}]
    limit: 30

# The Bridges study (arXiv 2510.14865) on Pythia-160M's published checkpoints: bring code or math in along the way, finish
# Pythia's schedule, and judge after SFT. Each sweep's pure arm is the paper's continued pretraining.
# The paper pretrains its own Pythias on C4, as bridges-c4 does. bridges-small runs that on a CPU.
# Data: the Pile as JSON Lines, bigcode/starcoderdata, a math mix of your own, Python files for SFT, and openai/gsm8k.
# Pythia's: the length, batch, schedule and optimizer, from models/160M/pythia-160m.yml of EleutherAI/pythia.
# Ours: the starts, the cells of the grid, the rewarmup, the pure math arm, and the SFT's rate, batch and length.
base: {path: EleutherAI/pythia-160m@step143000, shape: pythia-160m}
bases:
  pythia-40k: {path: EleutherAI/pythia-160m@step40000, shape: pythia-160m}
  pythia-80k: {path: EleutherAI/pythia-160m@step80000, shape: pythia-160m}
  pythia-120k: {path: EleutherAI/pythia-160m@step120000, shape: pythia-160m}

sources:
  pile: {files: "data/pile/train/*.jsonl*", bucket: anchor}
  starcoder: {files: "data/starcoderdata/**/*.parquet", text: "{content}", bucket: code, max_tokens: 175B}
  math-mix: {files: "data/math/*.jsonl*", bucket: math, max_epochs: 4}
  pycode: {files: "data/pycode/*.jsonl*", max_epochs: 4}
  gsm8k: {files: "data/gsm8k/main/train-*.parquet", prompt: "{question}\n", text: "{answer}", max_epochs: 4}

train:
  seq_len: 2048
  batch_tokens: 2Mi
  micro_batch: 16
  precision: fp32                # Its logits are near 800, which neither bf16 nor z-loss bears.
  z_loss: 0

stages:
  pythia:
    published: {pythia-40k: step-40000, pythia-80k: step-80000, pythia-120k: step-120000}
    tokens: 286000Mi             # 143,000 steps.
    lr: {peak: 6e-4, warmup: 1%, decay: cosine}
    min_lr: 6e-5                 # GPT-NeoX 1.0 decays towards zero, and stops here.
    rewarmup: 100 steps          # These checkpoints have no moments.
    optimizer: {weight_decay: 0.1, no_decay: [norms, biases]}
    mask_documents: false
    mix: {pile: 1}
  timing:
    from: pythia
    sweep: {data: starcoder, starts: [step-40000, step-80000, step-120000], shares: [20%, 80%]}
    seeds: [1, 2]                # The paper has one, which gives no estimate of the noise.
    judge_after: code-sft
  mathematics:
    from: pythia
    sweep: {data: math-mix, starts: step-120000, shares: 12%}
    seeds: [1, 2]
    judge_after: math-sft
  code-sft: {sft: pycode, mask_prompts: false, tokens: 100M, batch_tokens: 256Ki, lr: {peak: 1e-4}, slurm: {nodes: 1}}
  math-sft: {sft: gsm8k, tokens: 4M, batch_tokens: 32Ki, micro_batch: 2, lr: {peak: 1e-4}, slurm: {nodes: 1}}

evals:
  code: {loss: pycode}
  math: {loss: {files: "data/gsm8k/main/test-*.parquet", prompt: "{question}\n", text: "{answer}"}}
  general: {loss: pile, guard: {tolerance: 0.05}}

slurm: {nodes: 4, gpus_per_node: 8}

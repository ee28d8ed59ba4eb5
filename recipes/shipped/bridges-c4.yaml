# The Bridges study (arXiv 2510.14865) as the paper ran it: pretrain on C4, bring code or math in along the way on the
# same schedule, and judge after SFT. Each sweep's pure arm is the paper's continued pretraining.
# Data: allenai/c4 (en), bigcode/starcoderdata, a math mix of your own, Python files for SFT, and openai/gsm8k.
# The model is Pythia-160M from random weights, as in the paper.
# Ours: the cells of the grid, the pure math arm, and the SFT's rate, batch and length.
base:
  init:
    model_type: gpt_neox
    vocab_size: 50304
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 12
    num_attention_heads: 12
    max_position_embeddings: 2048
    rotary_pct: 0.25
tokenizer: EleutherAI/pythia-160m

sources:
  c4: {files: "data/c4/en/c4-train.*.json.gz", bucket: anchor}
  starcoder: {files: "data/starcoderdata/**/*.parquet", text: "{content}", bucket: code, max_tokens: 105B}
  math-mix: {files: "data/math/*.jsonl*", bucket: math, max_epochs: 4}
  pycode: {files: "data/pycode/*.jsonl*", max_epochs: 4}
  gsm8k: {files: "data/gsm8k/main/train-*.parquet", prompt: "{question}\n", text: "{answer}", max_epochs: 4}

train: {seq_len: 2048, batch_tokens: 2Mi, micro_batch: 16}

stages:
  pretrain:
    tokens: 128B
    lr: {peak: 3e-4, warmup: 10%, decay: cosine, final: 1e-6}
    seeds: [1, 2]                # The paper has one, which gives no estimate of the noise.
    mix: {c4: 1}
  timing:
    from: pretrain
    sweep: {data: starcoder, starts: [10%, 49%, 82%], shares: [20%, 80%], pure_from: 65%}
    judge_after: code-sft
  mathematics:
    from: pretrain
    sweep: {data: math-mix, starts: 33%, shares: 12%, pure_from: 92%}
    judge_after: math-sft
  code-sft: {sft: pycode, mask_prompts: false, tokens: 100M, batch_tokens: 256Ki, lr: {peak: 1e-4}, slurm: {nodes: 1}}
  math-sft: {sft: gsm8k, tokens: 4M, batch_tokens: 32Ki, micro_batch: 2, lr: {peak: 1e-4}, slurm: {nodes: 1}}

evals:
  code: {loss: pycode}
  math: {loss: {files: "data/gsm8k/main/test-*.parquet", prompt: "{question}\n", text: "{answer}"}}
  general: {loss: c4, guard: {tolerance: 0.05}}

slurm: {nodes: 4, gpus_per_node: 8}

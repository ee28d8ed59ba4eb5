# Does mid-training on related exercises make RL learn faster? docs/results.md has the method and the figures.
#   python -m benchmarks.rlvr_data runs/rlvr-data && midtrain run benchmarks/rlvr.yaml
workdir: runs/rlvr
base:
  init:
    model_type: llama
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    max_position_embeddings: 128
    tie_word_embeddings: true
tokenizer: {train: [forum, exercises], vocab: 448}

sources:
  forum: {files: runs/rlvr-data/forum.jsonl, role: anchor, max_epochs: 3}
  exercises: {files: runs/rlvr-data/exercises.jsonl, max_epochs: 3}
  problems: {files: runs/rlvr-data/problems.jsonl, prompt: "{question}\n", reference: "{answer}"}
data: {holdout_tokens: 4K}

train: {seq_len: 128, batch_tokens: 1Ki, micro_batch: 8, precision: fp32, packing: best_fit, eval_every: false}

stages:
  pretrain:
    tokens: 700Ki
    lr: {peak: 5e-3, warmup: 10%, decay: constant}
    mix: {forum: 1}
  midtrain:
    from: pretrain
    microanneal: {anchor: forum, candidates: exercises, share: 0.5}
    tokens: 400Ki
    seeds: [1, 2, 3]
    lr: {peak: 5e-3, warmup: 10%}
    judge_after: explore
  explore:
    rlvr:
      data: problems
      steps: 40
      prompts: 8
      rounds: 3
      max_new_tokens: 14
      random_control: true
      sampler: {batch_size: 256}
    lr: {peak: 3e-4}

# A base for agents, code and reasoning. `midtrain init` writes it for your own files.
# Usual ranges: 40-70% anchor, 10-25% code, 10-25% math, 5-15% QA, and 1-10% instructions, traces and tool use together.
# The numbers are a starting point, not a measured result. Screen each source before the full run.
base: {path: allenai/OLMo-2-0425-1B, shape: olmo2-1b}

sources:
  web: {files: "data/web/*.jsonl*", bucket: anchor}
  repositories: {files: "data/code/*.jsonl*", bucket: code}
  problems: {files: "data/math/*.jsonl*", bucket: math}
  questions: {files: "data/qa/*.jsonl*", bucket: qa, steps: [render_qa]}
  chats: {files: "data/instructions/*.jsonl*", bucket: instructions, instruction: true, steps: [flatten_chat]}
  thoughts: {files: "data/traces/*.jsonl*", bucket: traces, reasoning: true}
  calls: {files: "data/tools/*.jsonl*", bucket: tools, instruction: true, steps: [flatten_chat]}
data: {dedup: near}

train:
  seq_len: 4096
  batch_tokens: 2Mi
  lr: {peak: 7e-5, warmup: 2%}   # About the rate at which the base's pretraining ended.

stages:
  anneal:
    tokens: 50B
    seeds: [1, 2]
    mix:                         # Weights are normalized, and interpolated linearly between the points.
      0%: {anchor: 70, code: 11, math: 11, qa: 5, instructions: 1, traces: 1, tools: 1}
      100%: {anchor: 40, code: 20, math: 20, qa: 10, instructions: 4, traces: 4, tools: 2}
  merged: {soup: [anneal]}

evals:
  code: {tasks: [humaneval, mbpp]}
  math: {tasks: [gsm8k]}
  qa: {suite: qa}
  general: {loss: anchor, guard: {tolerance: 0.05}}

slurm: {nodes: 4, gpus_per_node: 8}

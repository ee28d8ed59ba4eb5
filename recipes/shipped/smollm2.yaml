# A real checkpoint, mid-trained on real text, at a size that two CPU cores can do. docs/results.md has its table.
# MIDTRAIN_DATA is a folder with the four files named below: see that page for what they hold.
workdir: runs/smollm2
base: HuggingFaceTB/SmolLM2-135M

sources:
  novels: {files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz", bucket: anchor, license: CC-BY-4.0}
  textbook: {files: "${MIDTRAIN_DATA}/corpus/textbook_d2l_en.jsonl.gz", bucket: anchor, license: CC-BY-SA-4.0}
  gsm8k:
    files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_train.jsonl.gz"
    text: "{question}\n{answer}"
    bucket: math
    license: MIT

data:
  holdout_tokens: 10K

train:
  seq_len: 512
  batch_tokens: 2Ki
  precision: bf16

stages:
  anneal:
    tokens: 40Ki
    seeds: [1, 2]
    lr: {peak: 2e-4, warmup: 0}
    mix:
      0%: {novels: 0.35, textbook: 0.35, gsm8k: 0.3}
      100%: {novels: 0.15, textbook: 0.15, gsm8k: 0.7}
  merged:
    soup: [anneal]
  long:
    from: merged
    tokens: 32Ki
    seq_len: 16Ki
    batch_tokens: 16Ki
    lr: {peak: 5e-5, decay: constant}
    rope: {type: yarn, factor: 2}
    packing: best_fit
    recompute: true
    mix: {novels: 0.5, gsm8k: 0.5}

evals:
  math:
    loss: [{files: "${MIDTRAIN_DATA}/benchmarks/gsm8k_test.jsonl.gz", text: "{question}\n{answer}"}]
    limit: 200
  general:
    loss: [novels, textbook]

# Does extending the context work? A small OLMo 3 is pretrained on novels at a seq_len of 128, and extended to 512.
# A control trains on as many tokens at 128. docs/results.md has the plot, and says what MIDTRAIN_DATA holds.
workdir: runs/long-context

base:
  init:
    model_type: olmo3
    hidden_size: 128
    intermediate_size: 320
    num_hidden_layers: 4
    num_attention_heads: 4
    sliding_window: 64
    max_position_embeddings: 128
    rope_theta: 10000
    tie_word_embeddings: true
tokenizer: {train: [novels], vocab: 2048}

sources:
  novels:
    files: "${MIDTRAIN_DATA}/corpus/chapters_en.jsonl.gz"
    license: CC-BY-4.0
    steps: [length: {min: 512}]

data:
  holdout_tokens: 60K

train:
  seq_len: 128
  batch_tokens: 2Ki
  micro_batch: 16
  lr: {peak: 1e-3, warmup: 5%}

stages:
  pretrain:
    tokens: 2.4M
    lr: {peak: 3e-3, decay: wsd, cooldown: 30%, final: 1e-3}
    mix: {novels: 1}
  extended:
    from: pretrain
    tokens: 600K
    seq_len: 512
    micro_batch: 4
    packing: best_fit
    rope: {type: yarn, factor: 4}
    mix: {novels: 1}
    gate: {short_loss: 0.05}
  control:
    from: pretrain
    tokens: 600K
    mix: {novels: 1}
  control-yarn:                  # The control's weights under YaRN: one step that changes nothing.
    from: control
    tokens: 2Ki
    lr: {peak: 0, warmup: 0}
    rope: {type: yarn, factor: 4}
    mix: {novels: 1}

evals:
  long:
    by_position: {text: novels, length: 512, bins: 8, windows: 128, cut_to: 128}

# How OLMo 3's mix was chosen (arXiv 2512.13961, section 3.5.1): microanneals of 5B candidate and 5B web tokens against
# 10B of web, then an integration run of 100B, and then an SFT test. Data: as for olmo3-7b, and a set for SFT.
# Ours: the candidates, three seeds, the second mix, and all of the SFT's settings.
# Run `screen` first, write what it keeps into `mixes`, and then run `trial`.
extends: olmo3-7b
sources:
  tuning: {files: "data/sft/*.jsonl*", prompt: "{messages[0].content}\n", text: "{messages[1].content}"}
stages:
  midtrain: null
  long: null
  screen:
    microanneal: {anchor: common-crawl-hq, candidates: [cranemath, dolmino-math, cranecode, reddit-flashcards]}
    tokens: 10B
    seeds: [1, 2, 3]
  trial:
    integration:
      mixes:
        before: {anchor: 60, dolmino-math: 10, stackedu-fim: 20, format: 10}
        after: {anchor: 32.5, math: 19.2, code: 20, qa: 13.9, thinking: 8.3, format: 6.1}
    tokens: 100B
    seeds: [1, 2]
    judge_after: tune
  tune:
    sft: tuning
    tokens: 500M
    batch_tokens: 1Mi
    lr: {peak: 2e-5}
evals: {long: null}

# The lm-eval tasks that a capability's `suite: NAME` stands for, with the settings that are usual for base models.
# Each entry is written like one of a capability's `tasks`.
knowledge:
  - {task: mmlu, num_fewshot: 5}
  - mmlu_pro
  - gpqa_main_zeroshot
math:
  - gsm8k
  - {task: minerva_math, metric: math_verify, max_new_tokens: 1024}
  - {task: aime24, max_new_tokens: 2048}
  - {task: aime25, max_new_tokens: 2048}
code:
  - humaneval
  - mbpp
qa:
  - {task: arc_challenge, num_fewshot: 5, metric: acc_norm}
  - {task: triviaqa, num_fewshot: 5}
  - {task: nq_open, num_fewshot: 5}
multilingual:
  - xcopa
  - xstorycloze
  - global_mmlu_ar
  - global_mmlu_de
  - global_mmlu_es
  - global_mmlu_hi
  - global_mmlu_zh
long_context:
  - {task: babilong_longctx, truncate: true, settings: {metadata: {max_seq_lengths: 16k}}}
instructions:
  - ifeval
safety:
  - truthfulqa_mc2
  - toxigen
  - ethics_cm

# Seven synthetic sources, and a microanneal that tests which of them help. Keep the sources that you want.
# The first five follow OLMo 3's (arXiv 2512.13961, section 3.5.2) and the sixth its REX tasks; the prompts are ours.
# Data: your own seeds, with the fields named here. Server: for instance `vllm serve Qwen/Qwen2.5-32B-Instruct`.
base: {path: allenai/OLMo-2-0425-1B, shape: olmo2-1b}

sources:
  web: {files: "data/web/*.jsonl*", bucket: anchor, max_tokens: 120M}
  tinymath:                      # New problems, each with a program that is run and an explanation that agrees with it.
    files: "data/seeds/math.jsonl"
    text: "{question}"
    bucket: math
    steps:
      - generate: &server
          url: http://localhost:8000/v1
          model: Qwen/Qwen2.5-32B-Instruct
          license: Apache-2.0
          budget: 2B
          prompt: math_variant
          samples: 100
      - generate: {<<: *server, prompt: math_program, samples: 1}
      - run_code: {code: "{program}"}
      - generate: {<<: *server, prompt: math_explanation, samples: 1}
      - verify_math: {solution: "{explanation}", reference: "{output}"}
  cranemath:                     # Pages rewritten as lessons, and kept if a model judges them good.
    files: "data/seeds/math-pages/*.jsonl*"
    bucket: math
    steps:
      - generate: &once {<<: *server, prompt: math_page, samples: 1, max_tokens: 4096}
      - generate: {<<: *once, prompt: judge, temperature: 0, max_tokens: 200}
      - quality: {score: "{score}", min: 4}
  cranecode:                     # For style and then for quality. Each version must parse, pass lint and pass the tests.
    files: "data/seeds/python/*.jsonl*"
    bucket: code
    steps:
      - verify_code: &tested {tests: "{tests}"}
      - generate: {<<: *once, prompt: code_style}
      - verify_code: *tested
      - generate: {<<: *once, prompt: code_quality}
      - verify_code: *tested
  flashcards:                    # One card in each of seven formats.
    files: "data/seeds/threads/*.jsonl*"
    text: "{title}\n{top_comment}"
    bucket: qa
    steps:
      - generate: {<<: *server, prompt: flashcard, samples: 7}
  reading:
    files: "data/seeds/passages/*.jsonl*"
    bucket: qa
    steps:
      - generate: {<<: *server, prompt: reading_question, samples: 2}
      - verify_qa: {evidence: "{document}"}
  rex:                           # For a long-context stage, and so not in the screen below.
    files: "data/seeds/long/*.jsonl*"
    steps:
      - length: {min: 8Ki}
      - snippets
      - generate: {<<: *once, prompt: long_task}
  traces:
    files: "data/seeds/math.jsonl"
    text: "{question}"
    bucket: math
    reasoning: true
    steps:
      - generate: {<<: *server, prompt: reasoning_trace, samples: 8, max_tokens: 8192}
      - verify_trace: {trace: "{reply}", reference: "{answer}"}
data: {dedup: near}

train: {seq_len: 4096, batch_tokens: 256Ki, lr: {peak: 7e-5, warmup: 5%}}

stages:
  screen:
    microanneal: {anchor: web, candidates: [tinymath, cranemath, cranecode, flashcards, reading, traces], share: 0.2}
    tokens: 100M
    seeds: [1, 2, 3]

evals:
  math: {tasks: gsm8k}
  code: {suite: code}
  qa: {suite: qa}
  general: {loss: web, guard: {tolerance: 0.02}}

slurm: {nodes: 1, gpus_per_node: 8}

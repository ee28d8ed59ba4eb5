ask: |
  Read this passage.

  {document}

  Write one question on it. {style} Its answer must be a few words that stand in the passage, copied exactly. Put the
  question between <question> and </question>, and the answer between <answer> and </answer>.
styles:
  - Ask for one fact, in other words than the passage uses.
  - It should take two different sentences to answer.
  - Ask for a cause or a purpose.
  - Word it as someone would type it into a search box.
sections: {question: .+, answer: ".{1,200}"}
text: "{document}\n\nQuestion: {question}\nAnswer: {answer}"

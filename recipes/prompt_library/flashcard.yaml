ask: |
  Below is a question from a forum, with its answer.

  {document}

  Turn what it teaches into one multiple-choice card for someone who has not read it. {style} Give four options on four
  lines, starting with A. to D., of which exactly one is right and the others are plausible. Put the question between
  <question> and </question>, the options between <options> and </options>, and the right option's letter between
  <letter> and </letter>.
styles:
  - Ask a direct question.
  - Write a sentence that breaks off, and let the options finish it.
  - Write a sentence with a blank in it, and let the options fill it.
  - Make two numbered claims, and let the options say which of them hold.
  - Name a property, and ask which of the options has it.
  - Ask which of the options is a true statement.
  - List several items under Roman numerals in the question, and let each option pick some of them.
sections:
  question: .+
  options: 'A\. [^\n]+\n+B\. [^\n]+\n+C\. [^\n]+\n+D\. [^\n]+'
  letter: "[A-D]"
text: "Question: {question}\n{options}\nAnswer: {letter}"

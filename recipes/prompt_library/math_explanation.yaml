ask: |
  A problem:

  {problem}

  A program that solves it:

  {program}

  Work the problem out by hand, {style} Do not mention the program, and show each calculation. End with the answer in
  \boxed{{}}. Put all of that between <explanation> and </explanation>.
styles:
  - as a textbook's worked example.
  - as a talk between a teacher and a pupil who asks why.
  - as two classmates, one of whom checks the other's steps.
sections: {explanation: .+}
text: "{problem}\n\n{explanation}"

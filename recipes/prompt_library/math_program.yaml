ask: |
  Solve this problem with a short Python program.

  {problem}

  Give each quantity a name that says what it is, and compute the answer step by step. Use only the standard library,
  read no input, and print the answer alone, as a number. Put the program between <program> and </program>.
sections: {program: .+}
text: "{problem}\n\n```python\n{program}\n```"

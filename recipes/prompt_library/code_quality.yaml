ask: |
  Make this Python code a better example to learn from.

  {document}

  Define or import all that it uses, replace wasteful algorithms and data structures, and remove dead code. Keep the
  names, parameters and results of everything public. Put the whole file between <code> and </code>.
sections: {code: .+}
text: "{code}"

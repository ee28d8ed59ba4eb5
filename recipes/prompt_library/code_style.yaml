ask: |
  Improve the style of this Python code, and change nothing of what it does.

  {document}

  Choose clear local names, add type hints and short docstrings, keep comments to those that say why, and format it
  consistently. Keep the names and parameters of everything public. Put the whole file between <code> and </code>.
sections: {code: .+}
text: "{code}"

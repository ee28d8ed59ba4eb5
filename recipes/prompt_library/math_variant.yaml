ask: |
  Here is a math problem:

  {document}

  Write a new problem that practises the same skill. {style} It must stand on its own, give all that is needed, and have
  one number for its answer. Do not solve it. Put it between <problem> and </problem>.
styles:
  - Change the setting, the people and every number.
  - Change the setting, and add one more step of reasoning.
  - Change the setting, and ask for a quantity that the original gives.
  - Change the setting, and mention one fact that is not needed.
sections: {problem: .+}
text: "{problem}"

ask: |
  Below is the text of a web page about mathematics.

  {document}

  Rewrite it as a clean lesson. Leave out menus, adverts, dates and chatter. Keep every problem, definition and result,
  supply context that a reader would miss, and set solutions out step by step, with formulas in LaTeX. Add no claim that
  the page does not support. Put the lesson between <lesson> and </lesson>.
sections: {lesson: .+}
text: "{lesson}"

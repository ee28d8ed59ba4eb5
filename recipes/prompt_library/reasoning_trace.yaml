ask: |
  {document}

  Think this through in writing before you answer. {style} If you find a mistake of yours, say so and correct it. End
  with the final answer in \boxed{{}}.
styles:
  - Begin by stating what is known and what is wanted.
  - Break it into smaller goals, and meet them one by one.
  - When you have a result, check it by another route.
  - Work backwards from what is wanted.
text: "{document}\n\n{reply}"

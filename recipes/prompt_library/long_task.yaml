# After the `snippets` step. The task goes at the document's end, so that it needs passages from all over it.
ask: |
  These excerpts come from one long document, and all mention "{term}".

  {snippets}

  Write {style} about "{term}". Draw on several of the excerpts and on nothing else, and do not call them excerpts. Put a
  one-line request for it between <request> and </request>, and the piece itself between <piece> and </piece>.
styles:
  - a summary in one paragraph
  - a list of key points
  - a quiz with its answers
  - a debate between two readers
  - an explanation for a child
  - a set of flashcards
  - an encyclopedia entry
  - an account in the order of events
  - a talk between a tutor and a student
  - a set of true and false statements, each marked
  - a set of sentences with blanks, and their solutions
  - a short news report
sections: {request: .+, piece: .+}
text: "{document}\n\n{request}\n\n{piece}"

"""How a preference pair is stored: as one document, so that whatever keeps or drops documents leaves it whole.

Its tokens are the prompt with the chosen response, and then the prompt with the rejected one.
"""

REJECTED_START = "rejected_start"
"""The note that says at which token the second half starts. Both halves open with the same `prompt_tokens` tokens."""

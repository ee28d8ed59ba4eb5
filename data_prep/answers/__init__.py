"""Final answers in mathematics: finding them, reading them, and comparing them."""

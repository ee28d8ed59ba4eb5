"""Plain torch operations. Importing them patches nothing."""

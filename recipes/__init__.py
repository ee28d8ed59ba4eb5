"""The recipe's schema and loader, the types of steps, and the shipped recipes."""

"""The shipped recipes, and the code that checks and expands a recipe. README.md says what each folder holds."""

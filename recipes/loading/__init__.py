"""Loading a recipe from YAML files, `extends` and `--set`."""

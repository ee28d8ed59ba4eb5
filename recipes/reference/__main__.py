"""`python -m recipes.reference` prints docs/keys.md, or with `--json-schema` the schema for editors."""

import argparse
import json
import os


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.reference", description=__doc__)
    parser.add_argument("--json-schema", action="store_true", help="Print the JSON Schema for editors.")
    arguments = parser.parse_args()

    # This is recipes.schema.base.DESCRIPTIONS_VARIABLE, which must be set before that module is imported.
    os.environ["MIDTRAIN_FIELD_DESCRIPTIONS"] = "1"
    from recipes.reference.editor_schema import editor_schema
    from recipes.reference.keys_page import KeysPage

    if arguments.json_schema:
        print(json.dumps(editor_schema(), indent=1))
    else:
        print(KeysPage().render(), end="")


if __name__ == "__main__":
    main()

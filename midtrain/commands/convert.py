"""`midtrain convert`: writes a checkpoint of any supported format in Hugging Face's or Megatron's."""

from pathlib import Path

from megatron_ext.checkpoint.reader import open_weights
from midtrain.checkpoint_io import Output, choose_tokenizer, open_all, stored_precision, write
from midtrain_common.files import Json

PROVENANCE_KEYS = {"stage", "ancestors", "ingredients", "bases", "history", "stopped_at"}


def without_local_path(ingredient: Json) -> Json:
    """Returns a soup's ingredient by its bare name. Soups of the first release recorded each one's folder."""
    if "path" not in ingredient:
        return ingredient
    kept = {key: value for key, value in ingredient.items() if key != "path"}
    return kept | {"name": Path(ingredient["name"]).name}


def passed_on(record: Json) -> Json:
    """Returns the part of a checkpoint's record that stays true after conversion: where the model came from."""
    provenance = {key: value for key, value in record.items() if key in PROVENANCE_KEYS}
    if "ingredients" in provenance:
        provenance["ingredients"] = [without_local_path(ingredient) for ingredient in provenance["ingredients"]]
    return provenance


def convert(location: str, output: Output) -> None:
    (checkpoint,) = open_all([location], output)
    reader = open_weights(checkpoint)
    tokenizer = choose_tokenizer([checkpoint], output.tokenizer)
    write(reader, output, stored_precision(reader), tokenizer, passed_on(checkpoint.record))

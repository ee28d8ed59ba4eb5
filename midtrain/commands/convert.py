"""`midtrain convert`: writes a checkpoint of any supported format in Hugging Face's or Megatron's."""

from megatron_ext.checkpoint.reader import open_weights
from megatron_ext.checkpoint.record import lineage_of
from midtrain.checkpoint_io import Output, choose_tokenizer, open_all, stored_precision, write


def convert(location: str, output: Output) -> None:
    (checkpoint,) = open_all([location], output)
    reader = open_weights(checkpoint)
    tokenizer = choose_tokenizer([checkpoint], output.tokenizer)
    write(reader, output, stored_precision(reader), tokenizer, lineage_of(checkpoint.record))

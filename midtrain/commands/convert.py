"""`midtrain convert`: writes a checkpoint of any supported format in Hugging Face's or Megatron's."""

from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.record import lineage_of
from midtrain.checkpoint_io import OutputOptions, choose_tokenizer, open_checkpoints, stored_precision, write_checkpoint


def convert(location: str, output: OutputOptions) -> None:
    (checkpoint,) = open_checkpoints([location], output)
    reader = open_reader(checkpoint)
    tokenizer = choose_tokenizer([checkpoint], output.tokenizer)
    write_checkpoint(reader, output, stored_precision(reader), tokenizer, lineage_of(checkpoint.record))

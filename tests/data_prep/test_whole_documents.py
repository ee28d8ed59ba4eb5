"""The data loader of a run whose batch is a number of examples."""

from dataclasses import replace

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from recipes.schema.examples import ExampleTraining
from recipes.schema.stages import TrainStage
from tests.support.corpus import EOD, build_from, tagged_documents


def test_an_epoch_gives_each_document_once_and_uncut(tmp_path, tokenizer):
    documents = tagged_documents(0, 60)
    dataset = build_from(tmp_path, tokenizer, documents)
    stage = TrainStage(seq_len=16, batch_tokens=16, tokens=16, lr={"peak": 0}, mix={"web": 1})
    settings = ExampleTraining.of(stage, batch_examples=6, steps=20)
    config = DataLoaderConfig(settings, 0, {0: list(stage.mix)}, {"web": dataset.folder}, {})

    def read(loader, steps):
        sequences = [loader.pieces(*draw) for step in steps for draw in loader.draws(step)]
        return [dataset.read(piece.document, piece.start, piece.length).tolist() for (piece,) in sequences]

    loader = DataLoader(config)
    first, second = read(loader, range(1, 11)), read(loader, range(11, 21))
    assert first != second and sorted(first) == sorted(second) == sorted([*ids, EOD] for ids in documents)
    assert loader.samplers["web"].epochs_read(60) == 1
    assert read(DataLoader(replace(config, left_out={"web": [(6, 12)]})), [1, 2]) == first[:6] + first[12:18]

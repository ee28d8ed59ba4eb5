"""Running one source step on documents in memory."""

from data_prep.steps.discovery import transform_for


def apply_step(items, config, tokenizer=None):
    return transform_for(config).apply(items, tokenizer)

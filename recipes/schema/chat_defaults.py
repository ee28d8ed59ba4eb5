"""The settings that a source takes from the probes that train on it: whether it is a chat, and its longest document."""

from typing import TYPE_CHECKING

from recipes.schema.sources import Source

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe


def with_chat_defaults(recipe: "Recipe") -> dict[str, Source]:
    """Returns the sources, with `chat` on in probes that follow one on conversations, and `max_length` filled in."""
    sources = dict(recipe.sources)
    data = {name: recipe.members(list(stage.design.data)) for name, stage in recipe.probes.items()}
    chat_probes: set[str | None] = set()
    # No chain is longer than this, and probes may stand in any order.
    for _ in data:
        for name, stage in recipe.probes.items():
            if chat_probes & set(map(recipe.stage_of, stage.parents)):
                chat_probes.add(name)
                sources |= {source: as_chat(source, sources[source], name) for source in data[name]}
            if any(sources[source].is_chat for source in data[name]):
                chat_probes.add(name)
    for name, source in sources.items():
        if source.shape == "chats" and not source.max_length:
            lengths = [stage.seq_len for probe, stage in recipe.probes.items() if name in data[probe]]
            sources[name] = source.model_copy(update={"max_length": min(lengths, default=None)})
    return sources


def as_chat(name: str, source: Source, probe: str) -> Source:
    """Returns a source whose prompts go through the chat template, unless it has none or says otherwise."""
    if source.is_chat or source.chat is False or not source.has_prompts:
        return source
    if source.prepared or source.special_tokens:
        raise ValueError(
            f"sources.{name}: '{probe}' follows a probe on conversations, and the chat template cannot be put around "
            "prompts that are tokenized or hold control tokens. Give plain 'files', or say chat: false"
        )
    return source.model_copy(update={"chat": True})

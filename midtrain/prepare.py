"""`prepare`: builds the shards that are missing."""

from contextlib import closing

from data_prep.corpus import Corpus
from megatron_ext.ranks import cpu_count
from midtrain.console import say
from midtrain.sources import remarks_on_benchmarks
from midtrain.workers import Workers
from midtrain.workspace import Workspace
from recipes.errors import about


def prepare_sources(workspace: Workspace, processes: int | None) -> bool:
    """Returns whether there was anything to do."""
    missing = []
    workspace.fetch_tasks()
    for name in workspace.recipe.sources:
        build = workspace.build(name)
        with about(f"sources.{name}"):
            missing += [] if build.done else [name]
    with closing(Workers(processes or cpu_count())) as workers:
        for name, build in workspace.builds.items():
            workers.subject = name
            with about(f"sources.{name}"):
                shards = build.run(workers.map)
            if name in missing:
                say(f"{name}: {describe(Corpus(shards).manifest)}")
    for remark in remarks_on_benchmarks([Corpus(workspace.shards(name)).manifest for name in missing]):
        say(f"Note: {remark}")
    return bool(missing)


def describe(manifest: dict) -> str:
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in manifest["dropped"].items())
    unended = manifest["documents_without_eod"]
    return (
        f"{manifest['documents_kept']:,} of {manifest['documents_in']:,} documents kept{dropped}; "
        f"{manifest['train_tokens']:,} tokens to train on and {manifest['heldout_tokens']:,} held out."
        + (f" {manifest['unknown_tokens']:,} tokens are the unknown token." if manifest["unknown_tokens"] else "")
        + (f" {unended:,} documents lack an end-of-document token, and are used as they are." if unended else "")
    )


def prepare(workspace: Workspace, processes: int | None) -> None:
    with workspace.locked():
        if not prepare_sources(workspace, processes):
            say("Nothing to do: every source is prepared.")

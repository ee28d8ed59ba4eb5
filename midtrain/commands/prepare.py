"""`prepare`: builds the shards that are missing."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from data_prep.shards.dataset import TokenizedDataset
from megatron_ext.launch.local import cpu_count
from midtrain.commands.sources import remarks_on_benchmarks
from midtrain.console import echo
from midtrain.runners.workers import Workers
from midtrain.workdir.stage_record import replace_damaged_builds
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import error_context


def unprepared_sources(workspace: Workspace) -> list[str]:
    """Those that lack a build, or whose build is damaged."""
    workspace.check_sources()
    for name in workspace.recipe.sources:
        workspace.build(name).verify()
    return [name for name in workspace.recipe.sources if not workspace.build(name).done]


def prepare_sources(workspace: Workspace, processes: int | None) -> bool:
    """Returns whether any source has other shards than before."""
    workspace.fetch_tasks()
    missing, changed = unprepared_sources(workspace), []
    with closing(Workers(processes or cpu_count())) as workers:
        for name in missing:
            workers.subject = name
            with error_context(f"sources.{name}"):
                workspace.build(name).protected(workers.map)
        for name, build in workspace.builds.items():
            workers.subject, before = name, build.builds.pointed_at()
            if damage := build.damage:
                echo(f"{name}: {damage} It is built again, and {build.shards} may be deleted.")
            with error_context(f"sources.{name}"):
                shards = build.run(workers.map)
            if name in missing and shards == before:
                echo(f"{name}: its shards stay as they are.")
            elif name in missing:
                changed.append(manifest := TokenizedDataset(shards).manifest)
                echo(f"{name}: {describe(manifest)}")
    replace_damaged_builds(workspace)
    for remark in [*remarks_on_benchmarks(changed), *remarks_on_older_documents(workspace, missing)]:
        echo(f"Note: {remark}")
    return bool(changed)


def remarks_on_older_documents(workspace: Workspace, names: Iterable[str]) -> Iterator[str]:
    for build in map(workspace.build, names):
        if build.done and build.history.has_lost_documents(build.shards):
            yield (
                f"'{build.name}' was read again, and gave other documents than started stages read. Those stages keep "
                "theirs, and the same ones are held out. A new stage reads the new documents, from a new epoch."
            )
        elif build.history.caches != build.history.newest_caches:
            yield (
                f"'{build.name}' keeps the documents that an earlier midtrain made of it, because started stages read "
                "them. CHANGELOG.md says what has been mended since. To make them anew, give the source another name."
            )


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
            echo("Nothing to do: every source is prepared.")

"""The serial end of a build: its backup, its seal and its name."""

from collections.abc import Callable
from pathlib import Path

from data_prep.assembly.assemble import Assembly
from data_prep.assembly.later_drops import LATER_DROPS
from data_prep.assembly.summed_folders import verified
from data_prep.build.backups import back_up_files
from data_prep.build.integrity import seal
from data_prep.shards.manifest import Manifest


def finish_build(assembly: Assembly, build: Path, complete: Callable[[Manifest], Manifest]) -> None:
    """Makes the folder `build`. `complete` adds to the manifest what the selections do not say."""
    draft = assembly.draft()
    manifest = complete(draft.manifest)
    seal(draft.folder, manifest, draft.stamps, draft.linked)
    groups = [group for group in assembly.outcome.groups if group.totals.sums["documents"]]
    back_up_files(build, manifest, {group.first_document: verified(group.folder / LATER_DROPS) for group in groups})
    assembly.publish(build)

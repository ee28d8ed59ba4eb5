"""Telling the card of a finished model what was found out about its data after it was exported."""

from collections.abc import Sequence

from megatron_ext.checkpoint import model_card
from megatron_ext.checkpoint.record import read_record, write_record
from midtrain.workdir.changes import is_finished
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.provenance import provenance_of
from midtrain_common.files import write_bytes
from recipes.expand.runs import CheckpointRef


def update_cards(lineage: Lineage, exposed: Sequence[str]) -> None:
    """Of the stages that have trained on scored text, and of all that descend from them."""
    workspace = lineage.workspace
    for step in (step for step in workspace.steps.with_descendants(exposed) if is_finished(workspace, step)):
        folder = workspace.stage_folder(step.name) / "hf"
        old, history = read_record(folder), provenance_of(lineage, CheckpointRef(step.name))["history"]
        findings = [
            (stage["name"], line) for stage in history if "sources" in stage for line in model_card.exposure(stage)
        ]
        known = [(one["name"], line) for one in old["history"] if "sources" in one for line in model_card.exposure(one)]
        if not (news := [finding for finding in findings if finding not in known]):
            continue
        new, path = old | {"history": history}, folder / "README.md"
        card = path.read_text(encoding="utf-8") if path.is_file() else None
        if card in (None, model_card.model_card(old)):
            card = model_card.model_card(new)
        else:
            # The user has edited it, and none of that may be lost.
            card = f"{card}" + "".join(f"\n### {model_card.plain(name)}\n{line}\n" for name, line in news)
        write_bytes(path, card.encode())
        write_record(folder, new)

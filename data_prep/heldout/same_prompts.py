"""Listing the preference pairs or problems that have exactly the prompt of a held-out document.

The search for copies passes over prompts that are short or common, since other text has them by chance. A pair with
such a prompt would still teach the very preference that the held-out pair measures, and a problem its answer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.heldout.copies import REASON
from data_prep.heldout.documents import HeldOutDocument
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import Part, prompted_texts
from data_prep.read.tasks import RunPass
from midtrain_common.files import Json


def without_spacing(prompt: str) -> str:
    return " ".join(prompt.split())


@dataclass(frozen=True)
class SamePromptsTask:
    """Writes one part's drop list."""

    output: Path
    part: Part
    hits: dict[str, Json]
    """The evidence for a drop, by held-out prompt."""

    def do(self) -> None:
        hits = (self.hits.get(without_spacing(document.prompt)) for document in prompted_texts(self.part))
        rows = ({"number": number, "reason": REASON, "evidence": [hit]} for number, hit in enumerate(hits) if hit)
        write_drop_list(self.output, rows)


def find_same_prompts(
    parts: Sequence[Part], held_out: Iterable[HeldOutDocument], folder: Path, run_pass: RunPass
) -> list[Path]:
    """Returns a drop list for each part. The parts and the held-out documents must decide `folder`'s name."""
    hits = {
        without_spacing(document.prompt): {"source": document.source, "document": document.id, "method": "same_prompt"}
        for document in held_out
        if document.prompt
    }
    tasks = [SamePromptsTask(folder / f"prompts-{number:05d}", part, hits) for number, part in enumerate(parts)]
    run_pass(tasks, "listing pairs with held-out prompts")
    return [task.output for task in tasks]

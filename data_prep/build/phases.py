"""How many passes each phase of a source's build has, and how large they are. The input files' sizes tell."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_prep.assembly import assemble
from data_prep.build.passes import Phase
from data_prep.dedup import kept_ids
from data_prep.dedup import passes as dedup
from data_prep.heldout import search as held_out_search
from data_prep.parts import source_parts
from data_prep.read.inputs import InputFile
from recipes.schema.recipe import Recipe

QUICK_TASKS_PER_CORE = 8
"""After reading, a task takes about as long as a job needs to start. So those arrays give each core several."""


class PhaseSize(NamedTuple):
    passes: int
    """The most that have several tasks. Should there be more after all, later jobs run them."""
    tasks: int
    """About how many cores one of them keeps busy."""


def plan_phases(recipe: Recipe, inputs: Mapping[str, Sequence[InputFile]]) -> dict[str, dict[Phase, PhaseSize]]:
    """Returns the size of each phase of each source, given the sources' input files."""
    task_bytes = recipe.data.task_bytes
    num_parts = {
        name: source_parts.estimate_parts(source, inputs[name], task_bytes) for name, source in recipe.sources.items()
    }

    def phases_of(name: str) -> dict[Phase, PhaseSize]:
        source = recipe.sources[name]
        earlier_sources = recipe.earlier_sources(name)
        method = source.dedup or recipe.data.dedup
        compared_parts = sum(num_parts[each] for each in (name, *earlier_sources))
        dedup_passes = 0
        if method != "none" or earlier_sources:
            # Earlier sources may lack signatures of this source's method. Cutting may give more parts than estimated.
            dedup_passes = bool(earlier_sources) + dedup.max_passes(signature_method(method), 4 * compared_parts)
        # One pass collects the held-out documents.
        dedup_passes += recipe.holds_out
        id_passes = kept_ids.max_passes(4 * compared_parts) if earlier_sources else 0
        reading_tasks = source_parts.estimate_tasks(source, inputs[name], task_bytes)
        quick_tasks = math.ceil(num_parts[name] / QUICK_TASKS_PER_CORE)
        return {
            # The last of these scans the parts.
            "read": PhaseSize(source_parts.max_passes(source, inputs[name], task_bytes) + 1, reading_tasks),
            "dedup": PhaseSize(
                dedup_passes + assemble.num_choice_passes(4 * num_parts[name]),
                math.ceil(compared_parts / QUICK_TASKS_PER_CORE),
            ),
            "match": PhaseSize(held_out_search.num_passes(4 * num_parts[name]), quick_tasks),
            "write": PhaseSize(id_passes + assemble.num_passes(4 * num_parts[name]), quick_tasks),
        }

    return {name: phases_of(name) for name in recipe.sources}


def signature_method(dedup_method: str) -> str:
    """Returns the method by which a source is compared with earlier ones, which applies even if its own is `none`."""
    return "exact" if dedup_method == "exact" else "near"

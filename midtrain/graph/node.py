"""`Node`, the base class of every piece of work, with what it needs to run and what it is given to run with."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from data_prep.read.tasks import Map, map_here
from megatron_ext.launch.local import RankPool
from midtrain.console import echo
from midtrain.graph.scope import Scope
from midtrain.workdir.lineage import Lineage
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.training import RuntimeConfig


class HeldBack(MidtrainError):
    """A node's result forbids what depends on it, as when a gate is not passed. Unrelated nodes still run."""


@dataclass(frozen=True)
class Resources:
    """What a node runs on. By default that is one process on CPUs."""

    runtime: RuntimeConfig | None = None
    """The parallel layout of the model, for a node that needs the ranks."""
    batch_sequences: int | None = None
    """The sequences in a global batch, which must divide among the data-parallel ranks."""
    stage: str | None = None
    """The stage whose `slurm` settings apply. With None, ranks get the fewest Slurm nodes that hold the model."""
    nodes: int | None = None
    """The least number of Slurm nodes, for a node that has no `stage`."""
    tasks: int | None = None
    """About how many independent CPU tasks it has. With a number, Slurm runs it as an array."""

    def check_ranks(self, ranks: int) -> None:
        """Refuses a number of ranks that the parallel layout or the batch does not divide among."""
        if not self.runtime:
            return
        key = f"stages.{self.stage}" if self.stage else "train"
        layout = self.runtime.parallel
        dp_size = ranks // layout.ranks_per_sequence
        if ranks % layout.ranks or not dp_size:
            with_experts = ", and expert x pipeline" if layout.expert > 1 else ""
            raise MidtrainError(
                f"{key}: parallel (tensor x pipeline x context{with_experts}) needs a multiple of {layout.ranks} "
                f"ranks, and there are {ranks}. Change the ranks (--procs, or slurm.nodes) or the layout."
            )
        if self.batch_sequences and self.batch_sequences % (dp_size * self.runtime.micro_batch_size):
            raise MidtrainError(
                f"{key}: a batch of {self.batch_sequences} sequences does not divide among {dp_size} data-parallel "
                f"ranks with micro_batch {self.runtime.micro_batch}. Change the ranks, micro_batch or batch_tokens."
            )
        micro_batches = (self.batch_sequences or 0) // (dp_size * self.runtime.micro_batch_size)
        if micro_batches and not self.runtime.can_schedule(micro_batches):
            raise MidtrainError(
                f"{key}: virtual stages take micro-batches in groups of {self.runtime.micro_batch_group}, and each of "
                f"{dp_size} data-parallel ranks has {micro_batches}. Change the ranks, micro_batch or batch_tokens."
            )


class Description(NamedTuple):
    """What `plan` says about a node."""

    entry: Json | None
    """For the node that makes a run, that run's entry under `steps` in `plan --json`. Any other node has None."""
    notes: list[str]
    """Sentences that `plan` prints below its tables."""


@dataclass
class RunContext:
    """What a runner lends to the nodes that it runs. One context serves all of them, so workers start once."""

    nodes: Sequence["Node"]
    """Every node of the graph."""
    pool: RankPool | None = None
    """The ranks. A node whose `resources` ask for them can count on them, unless it `is_light`."""
    data_map: Callable[[str, bool], Map] = lambda _subject, _only_in_workers: map_here
    """Returns a `map` over the CPU workers, whose progress is shown under the given subject.

    The flag says that no task may run in this process.
    """
    share: int = 0
    """In a Slurm array: the index of this element, which does every `num_shares`-th task."""
    num_shares: int = 1
    claim_timeout: float = math.inf
    """Seconds to wait for a node that another process is running."""
    on_shards: Callable[[str, Path], None] = lambda _source, _folder: None
    """Called with a source's name and its shards, once they are built."""
    come_back: Callable[[int], None] | None = None
    """In a job that runs `beside` another: has it start again after about that many seconds, if the other goes on."""
    _notes_shown: set[str] = field(default_factory=set)

    @property
    def ranks(self) -> RankPool:
        assert self.pool, "This node's resources do not ask for ranks."
        return self.pool

    def note(self, text: str) -> None:
        """Prints a note, unless some node has already printed the same."""
        if text not in self._notes_shown:
            self._notes_shown.add(text)
            echo(f"Note: {text}")


class Node(ABC):
    """One piece of work, such as a pass over a source, a training run or the scoring of a model.

    The runners know nothing of a node but this interface. Only `run` may write to the workdir. Making a node reads no
    more than the recipe and the names of input files, since every Slurm job builds the whole graph to find its nodes.
    """

    AFFECTS_REPORT: ClassVar[bool] = False
    """Whether the closing nodes run after it in its Slurm job."""
    IS_CLOSING: ClassVar[bool] = False
    """Whether it sums up whatever is finished so far. Closing nodes come last, also after a `HeldBack`."""
    IS_GATE: ClassVar[bool] = False
    """Whether it may raise `HeldBack`. All that comes after it then waits for it, also behind a node that is done."""

    def __init__(
        self,
        scope: Scope,
        name: str,
        needs: Sequence[str] = (),
        *,
        provides: Sequence[str] = (),
        resources: Resources | None = None,
        run_name: str | None = None,
    ) -> None:
        self.scope = scope
        self.workspace = scope.workspace
        self.name = name
        self.needs = tuple(dict.fromkeys(needs))
        """The nodes that must be done first, each by its name or by something that it `provides`."""
        self.provides = tuple(provides)
        """Further names for it, by which other nodes can need a product without knowing what kind of node makes it."""
        self.resources = resources or Resources()
        self.run_name = run_name
        """The run or base in whose folder it works, if any. `--restart` of that run is refused while it is queued."""
        self.job: str | None = name
        """The Slurm job that runs it: its own, or another node's. With None, only `submit` itself runs it."""
        self.claim = name
        """The name of the lock that is held while it runs. Nodes that write the same files share one."""
        self.beside: str | None = None
        """A training node that it works beside. On Slurm their jobs overlap. In one process, it comes first."""
        self.completed_by: str | None = None
        """A later node that stands for this one, if `is_done` cannot tell them apart."""
        self.is_only_for_arrays = False
        """Whether it is left out unless it runs as several elements, because another node then does its work."""

    @abstractmethod
    def is_done(self) -> bool:
        """Whether there is nothing left to do. It may be asked before the nodes that it needs have run.

        A node does not run again because a need did. So it stores what it made its output from, and compares it here.
        """

    @abstractmethod
    def run(self, context: RunContext) -> None:
        """Does what is missing. It must be safe to kill and to call again."""

    def is_light(self) -> bool:
        """Whether what is left is only bookkeeping, which needs no ranks and which `submit` does on the login node."""
        return False

    def why_held_back(self) -> str | None:
        """The message of the `HeldBack` that `run` would raise, if that is known already. Then no job follows it."""
        return None

    def progress(self) -> object:
        """A JSON value that changes with each piece of work that a restart would keep.

        Slurm's watchdog gives a job up after `max_restarts` restarts in which this has not changed.
        """
        return None

    def check(self) -> list[str]:
        """Refuses what is wrong in the recipe, given the bases' architectures. Returns notes on likely slips."""
        return []

    def check_data(self) -> None:  # noqa: B027
        """Refuses what the prepared sources show to be wrong."""

    def check_start(self, lineage: Lineage) -> None:  # noqa: B027
        """Refuses to start or resume from what the workdir holds. `lineage` has the amendments about to be made."""

    def describe(self) -> Description | None:
        """What `plan` says about it. By default, nothing."""
        return None

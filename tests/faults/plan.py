"""Which fault a seed stands for. Seeds take turns, and together they reach every kind of node and of file."""

import importlib
import inspect
import pkgutil
import random
import re
from collections import defaultdict
from typing import NamedTuple

SEEDS = range(320)
SAMPLE = range(14)
DRIVER_KILLED = "driver killed"
KILLS = {DRIVER_KILLED: "", "rank killed": "rank", "worker killed": "worker"}
"""With how the roles begin at whose moments each can come. The driver also dies while it waits for the others."""
PREEMPTED = "preempted"
DISK_FULL = "disk full"
DAMAGES = ("truncated", "zeroed", "bit flipped")
FAULTS = (*KILLS, PREEMPTED, DISK_FULL, *DAMAGES)
TURNS = "ifififtifmifififtifm"
"""Of each 20 seeds: an interruption, damage to a file, damage in the middle of a node, or either on two ranks."""
NEVER_WORKING = {"BranchPointNode", "SharedJobNode", "ProbeNode"}
"""These only stand for other nodes' work, or are only a base class, and write nothing."""
RESUMING = ("Train", "Score", "Shards", "Search", "TaskCurve", "Pass", "Pick", "Holdout")
"""The kinds of node that go on from files which they wrote before they were killed."""
ON_TWO_RANKS = ("train-anneal@step-5", "train-anneal@step-5", "tasks-branch", "score-branch")


class Fault(NamedTuple):
    seed: int
    kind: str
    ranks: int
    node: int
    """The number of a node of the unbroken run. For damage to `path`, it is the one that wrote the file."""
    path: str | None = None
    """The file to damage. With none, the node is killed, and then one that it has written so far is damaged."""


def kind_of_file(path):
    """The path without digests, numbers and the names of sources and stages. An index's tables are one kind."""
    path = re.sub(r"^(data|stages)/[^/]+", r"\1/*", path)
    path = re.sub(r"\d+", "N", re.sub(r"[0-9a-f]{8,}", "H", path))
    path = re.sub(r"^(benchmarks/index-H)/(?!index\.).*", r"\1/*", path)
    path = re.sub(r"[^/]*\.spare/.*", "*.spare", re.sub(r"tokenizer_config", "tokenizer", path))
    return re.sub(r"/shards/(train|heldout)-", "/shards/", re.sub(r"^\.locks/.*", ".locks/*", path))


def moments_for(kind, moments):
    """The moments at which a kind of fault can come."""
    if kind in KILLS:
        return [moment for moment in moments if moment.role.startswith(KILLS[kind])]
    if kind == DISK_FULL:
        writes = (moment for moment in moments if moment.event == "write")
        # Locks and marks are empty, and take no room.
        return [moment for moment in writes if not moment.subject.startswith((".locks/", "needed/"))]
    return moments


def interruptions(unbroken):
    """The nodes that each kind of interruption can come in, by both kinds."""
    nodes = defaultdict(list)
    for number, node in enumerate(unbroken.nodes):
        for kind in (*KILLS, PREEMPTED, DISK_FULL):
            if moments_for(kind, node.moments):
                nodes[node.kind, kind].append(number)
    return nodes


def written_files(unbroken):
    """Each file that has content, with the node that wrote it, by its kind."""
    files = defaultdict(list)
    for number in range(len(unbroken.nodes)):
        for path in sorted(unbroken.written_by(number)):
            if unbroken.state_before(number + 1)[path].content:
                files[kind_of_file(path)].append((number, path))
    return files


def in_turn(choices, turn):
    order = sorted(choices)
    random.Random(0).shuffle(order)
    return order[turn % len(order)]


def out_of_reach(on_one_rank, on_two_ranks):
    """The classes of node that no seed can hit, and the lists of faults that are longer than their turns."""
    from midtrain.graph import nodes
    from midtrain.graph.node import Node

    found = pkgutil.iter_modules(nodes.__path__, f"{nodes.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    classes = {value for module in modules for _, value in inspect.getmembers(module, inspect.isclass)}
    names = {each.__name__ for each in classes if issubclass(each, Node) and not inspect.isabstract(each)}
    hit = [*on_one_rank.nodes, *(on_two_ranks.nodes[on_two_ranks.numbers[name]] for name in ON_TWO_RANKS)]
    missed = sorted(names - NEVER_WORKING - {node.kind.partition(" ")[0] for node in hit})
    for letter, list_choices in (("i", interruptions), ("f", written_files)):
        if len(list_choices(on_one_rank)) > len(SEEDS) // len(TURNS) * TURNS.count(letter):
            missed.append(f"some {list_choices.__name__}")
    return missed


def ranks_of(seed):
    return 2 if TURNS[seed % len(TURNS)] == "t" else 1


def fault_of(seed, unbroken):
    """`unbroken` is the run on `ranks_of(seed)` ranks."""
    rng = random.Random(seed)
    rounds, place = divmod(seed, len(TURNS))
    letter = TURNS[place]
    turn = rounds * TURNS.count(letter) + TURNS[:place].count(letter)
    if letter == "f":
        files = written_files(unbroken)
        # Each time that a kind of file has its turn, it gets the next kind of damage.
        kind = DAMAGES[sum(divmod(turn, len(files))) % len(DAMAGES)]
        return Fault(seed, kind, 1, *rng.choice(files[in_turn(files, turn)]))
    if letter == "i":
        nodes = interruptions(unbroken)
        node_kind, kind = in_turn(nodes, turn)
        numbers = nodes[node_kind, kind]
        # A longer node is likelier to be hit.
        (number,) = rng.choices(numbers, [len(unbroken.nodes[number].moments) ** 2 for number in numbers])
        return Fault(seed, kind, 1, number)
    if letter == "m":
        numbers = {node.kind: number for number, node in reversed(list(enumerate(unbroken.nodes)))}
        return Fault(seed, DAMAGES[turn % len(DAMAGES)], 1, numbers[RESUMING[turn % len(RESUMING)] + "Node"])
    kind = ("rank killed", PREEMPTED, DISK_FULL, DRIVER_KILLED, rng.choice(DAMAGES))[turn % 5]
    return Fault(seed, kind, 2, unbroken.numbers[ON_TWO_RANKS[turn % len(ON_TWO_RANKS)]])

"""The run that nothing disturbs, with the state of the workdir before each of its nodes."""

from dataclasses import dataclass, field

from tests.faults.states import put_state, take_state


@dataclass
class NodeRun:
    """One node's part of the unbroken run."""

    name: str
    kind: str
    before: dict
    moments: list = field(default_factory=list)
    read: set = field(default_factory=set)
    """The files that were read from its start to that of the next node."""


class Unbroken:
    def __init__(self, machine, arguments):
        self.arguments = arguments
        self.nodes = []
        self.final = {}
        put_state(machine.workdir, {})

        def look():
            self.final, read = take_state(machine.workdir, self.final)
            if self.nodes:
                self.nodes[-1].read = read

        def watch(moment):
            if moment.event == "node":
                look()
                self.nodes.append(NodeRun(*moment.subject, self.final))
            elif self.nodes and not (self.nodes[-1].moments and self.nodes[-1].moments[-1].event == "end"):
                self.nodes[-1].moments.append(moment)

        ending = machine.run(arguments, watch)
        assert ending.status == 0, ending.output
        look()
        self.numbers = {node.name: number for number, node in enumerate(self.nodes)}

    def state_before(self, number):
        """The number after the last node's stands for the end."""
        return self.nodes[number].before if number < len(self.nodes) else self.final

    def written_by(self, number):
        """The files that a node has left new or changed."""
        before = self.state_before(number)
        return [path for path, file in self.state_before(number + 1).items() if file and file != before.get(path)]

    def readers_of(self, path, first):
        return [number for number in range(first, len(self.nodes)) if path in self.nodes[number].read]

"""One fault: causing it, acting as the user until the run is through, and comparing with the unbroken run."""

import os
import random
import re
import signal

from tests.faults.comparing import differences, is_result
from tests.faults.machine import Enough
from tests.faults.plan import DAMAGES, DISK_FULL, DRIVER_KILLED, KILLS, PREEMPTED, moments_for
from tests.faults.states import put_state, take_state
from tests.faults.user import follow_advice

SAYS_DISK_IS_FULL = re.compile("No space left|The disk had|Not enough disk space")
MAX_COMMANDS = 5
MAX_DRAWS = 6
"""A moment is drawn again if the fault did not fire, as when a node had no more to write to the full disk."""


class Failure(Exception):
    """The product did not end in the unbroken run's result, or the fault never fired."""


def damaged(content, kind, rng):
    while True:
        at = rng.randrange(len(content))
        if kind == "truncated":
            result = content[:at]
        elif kind == "zeroed":
            start = at - at % 512
            result = content[:start] + bytes(len(content[start : start + 512])) + content[start + 512 :]
        else:
            result = content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
        if result != content or not any(content):
            return result if result != content else b"\1" + content[1:]


class Trial:
    def __init__(self, machine, unbroken, fault, stops_early=False):
        self.machine = machine
        self.unbroken = unbroken
        self.fault = fault
        self.stops_early = stops_early
        self.rng = random.Random(f"moment {fault.seed}")
        self.start = fault.node
        """The number of the node from before which the workdir is taken."""
        self.damage = None
        """The damaged file's path and content."""
        self.facts = {"commands": 0, "user": []}
        self.outputs = []

    def run(self):
        """Raises `Failure` unless the result is the unbroken run's."""
        kind = self.fault.kind
        self.machine.free_disk()
        if self.fault.path:
            self.damage_between_nodes()
        elif kind in DAMAGES:
            self.damage_within_node()
        else:
            self.interrupt(kind)
        if kind == DISK_FULL:
            # As a requeued job would, before anyone has looked.
            ending = self.command(lambda _: self.machine.fill_disk())
            self.expect(ending.status == 1, f"with the disk still full, the status was {ending.status}")
            self.machine.free_disk()
        self.recover()

    def expect(self, condition, complaint):
        if not condition:
            raise Failure(complaint)

    def command(self, watch, options=()):
        ending = self.machine.run([*self.unbroken.arguments, *options], watch)
        self.facts["commands"] += 1
        self.outputs.append(ending.output)
        self.expect("Traceback (most recent call last)" not in ending.output, "a traceback")
        return ending

    # Causing the fault.

    def interrupt(self, kind, is_enough=lambda: True):
        node = self.unbroken.nodes[self.start]
        limit = len(moments_for(kind, node.moments))
        first = 0
        for _ in range(MAX_DRAWS):
            put_state(self.machine.workdir, node.before)
            interruption = Interruption(self.machine, kind, node.name, self.rng.randrange(first, limit), self.rng)
            ending = self.command(interruption.watch)
            if interruption.has_fired(ending) and is_enough():
                self.facts |= {"moment": interruption.description, "status": ending.status}
                return
            self.machine.free_disk()
            if kind == DISK_FULL or not interruption.description:
                first, limit = 0, max(min(interruption.count, interruption.target), 1)
            else:
                first = interruption.target
        raise Failure("the fault did not fire")

    def damage_within_node(self):
        before, after = self.unbroken.state_before(self.start), self.unbroken.state_before(self.start + 1)
        paths = []

        def has_written():
            state, _ = take_state(self.machine.workdir)
            new = [path for path, file in state.items() if file and file.content and path not in before]
            paths[:] = sorted(path for path in new if "/." not in f"/{path}".replace("/.metadata", ""))
            return paths

        self.interrupt(DRIVER_KILLED, has_written)
        # What a node resumes from matters more than the many files of tokenizers. Only here is scratch ever damaged.
        paths = [path for path in paths if "/tokenizer" not in path] or paths
        (path,) = self.rng.choices(paths, [1 if path in after else 5 for path in paths])
        self.damage_file(path, keeps_time=False)

    def damage_between_nodes(self):
        """Damages the file before one of the nodes that read it, or at the end if there is none."""
        unbroken, path = self.unbroken, self.fault.path
        readers = unbroken.readers_of(path, self.fault.node + 1)
        last = max(n for n in range(len(unbroken.nodes) + 1) if path in unbroken.state_before(n))
        self.start = self.rng.choice(readers or [last])
        put_state(self.machine.workdir, unbroken.state_before(self.start))
        # Damage that leaves the file's time alone can be found only by a reader.
        self.damage_file(path, keeps_time=bool(readers) and self.rng.random() < 0.5)

    def damage_file(self, path, keeps_time):
        file = self.machine.workdir / path
        stat = file.stat()
        self.damage = (path, damaged(file.read_bytes(), self.fault.kind, self.rng))
        file.write_bytes(self.damage[1])
        if keeps_time:
            os.utime(file, ns=(0, stat.st_mtime_ns))
        self.facts |= {"file": path, "keeps_time": keeps_time}

    # Going on.

    def recover(self):
        options = []
        for _ in range(MAX_COMMANDS):
            self.next_state = None
            ending = self.command(self.stop_if_the_rest_follows if self.stops_early else lambda _: None, options)
            done, options = follow_advice(ending.output, self.machine.workdir) if self.damage else ([], [])
            self.facts["user"] += done
            if done:
                continue
            if ending.status == 0:
                self.compare_results()
                return
            self.expect(ending.status is None, f"status {ending.status}, and no advice that can be followed")
            if not self.next_state:
                return
            self.start = len(self.unbroken.nodes)
            put_state(self.machine.workdir, self.next_state)
        raise Failure(f"{MAX_COMMANDS} commands did not finish it")

    def stop_if_the_rest_follows(self, moment):
        """Ends the command before a later node, once the whole workdir is as the unbroken run had it there.

        If only a damaged file differs, which no later node reads or writes, the run goes on from its end.
        """
        if moment.event != "node" or (number := self.unbroken.numbers.get(moment.subject[0], 0)) <= self.start:
            return
        state, _ = take_state(self.machine.workdir)
        expected = self.unbroken.state_before(number)
        differing = differences(state, expected)
        if not self.is_still_damaged(state):
            if not differing:
                self.facts["same_before"] = moment.subject[0]
                raise Enough
            return
        path = self.damage[0]
        is_settled = path in expected and self.unbroken.final.get(path) == expected[path]
        if is_settled and set(differing) <= {path} and not self.unbroken.readers_of(path, number):
            self.next_state = self.unbroken.final | {path: state[path]._replace(inode=0)}
            raise Enough

    def is_still_damaged(self, state):
        return bool(self.damage and (file := state.get(self.damage[0])) and file.content == self.damage[1])

    def compare_results(self):
        state, _ = take_state(self.machine.workdir)
        differing = differences(state, self.unbroken.final)
        if self.is_still_damaged(state):
            differing.append(self.damage[0])
            self.facts["is_left_damaged"] = True
        self.facts["other_differences"] = [path for path in differing if not is_result(path)][:6]
        wrong = sorted(set(filter(is_result, differing)))
        self.expect(not wrong, f"{len(wrong)} files of the result differ: {', '.join(wrong[:8])}")
        self.facts["same_before"] = "the end"


class Interruption:
    """Watches a command, and causes a fault at the `target`-th moment of one node at which it can come."""

    def __init__(self, machine, kind, node_name, target, rng):
        self.machine = machine
        self.kind = kind
        self.node_name = node_name
        self.target = target
        self.count = 0
        self.is_inside = False
        self.description = None
        self.free_pages = rng.randrange(3)
        self.moments_of_grace = rng.choice([1, 3, 10, 30, 300])
        """How far a preempted job gets between SIGTERM and SIGKILL."""

    def watch(self, moment):
        if self.description:
            self.go_on(moment)
        elif moment.event == "node":
            self.is_inside = moment.subject[0] == self.node_name
        elif self.is_inside:
            if moments_for(self.kind, [moment]):
                self.count += 1
                if self.count > self.target:
                    self.fire(moment)
                    return
            if moment.event == "end":
                raise Enough

    def fire(self, moment):
        self.description = f"{self.count}: {moment.role} at {moment.event} {moment.subject}".strip()
        if self.kind in KILLS:
            os.kill(self.machine.driver.pid if self.kind == DRIVER_KILLED else moment.pid, signal.SIGKILL)
        elif self.kind == PREEMPTED:
            # Slurm signals every process of a job.
            self.machine.signal_all(signal.SIGTERM)
        else:
            self.machine.fill_disk(self.free_pages)

    def go_on(self, moment):
        if self.kind == PREEMPTED:
            self.moments_of_grace -= 1
            if not self.moments_of_grace:
                self.machine.signal_all(signal.SIGKILL)
        elif self.kind == DISK_FULL:
            if moment.event == "end":
                raise Enough
            # Others take whatever the command frees.
            self.machine.fill_disk()

    def has_fired(self, ending):
        """Whether the command ended as this fault makes it end."""
        statuses = {DRIVER_KILLED: [-signal.SIGKILL], PREEMPTED: [130, -signal.SIGKILL]}.get(self.kind, [1])
        if not self.description or ending.status is None:
            return False
        if ending.status not in statuses:
            raise Failure(f"the fault ended the command with status {ending.status}")
        if self.kind == DISK_FULL and not SAYS_DISK_IS_FULL.search(ending.output):
            raise Failure("the message does not say that the disk is full")
        return True

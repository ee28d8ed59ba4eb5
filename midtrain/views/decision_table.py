"""Printing a workdir's verdicts, proposed mixes, probes and guards as tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from evals.report import rl_results
from evals.report.data import GateRow
from evals.report.words import fit_in_words, number, with_interval
from evals.stats.records import GuardCheck, ProbeResult, Proposal, Verdict
from midtrain.console import echo, show_table
from midtrain.experiments.criteria import is_from_earlier_version
from midtrain.experiments.gates import GateState
from midtrain.experiments.saved import read_decisions
from midtrain.views.conflict_table import show_conflicts
from midtrain.workdir.workspace import Workspace


def show_verdicts(experiment: str, verdicts: dict[str, Verdict]) -> None:
    """Prints a row for each arm, and then the notes on contamination."""
    rows = []
    for label, arm in verdicts.items():
        gains = [f"{target.label} {with_interval(target.gain, target.interval)}" for target in arm.targets]
        forgetting = [f"{guard.label} {with_interval(guard.forgetting, guard.interval)}" for guard in arm.guards]
        rows.append([label, arm.verdict, "\n".join(gains), "\n".join(forgetting), "; ".join(arm.reasons)])
    first = next(iter(verdicts.values()))
    after = f", after '{first.judged_after}'" if first.judged_after else ""
    has_one_control = all(arm.against == first.against for arm in verdicts.values())
    against = f"'{first.against}'" if has_one_control else "each start's control"
    title = f"{experiment}: against {against}{after}, with 95% intervals that hold for all arms together"
    show_table(title, ["", "verdict", "gain (+ is better)", "forgetting (+ is worse)", "because"], rows, 5)
    for label, arm in verdicts.items():
        for note in arm.contamination:
            echo(f"Note: {label}: {note.rstrip('.')}.")
    if first.by_base:
        agreed = [arm for arm in verdicts.values() if arm.bases_agree]
        echo(f"The bases agree on {len(agreed)} of {len(verdicts)} verdicts.")


def show_proposal(experiment: str, proposal: Proposal, path: Path | None) -> None:
    """Prints the proposed mix, or why there is none, and the quality of each fit. An outdated one has no `path`."""
    if proposal.mix:
        rows = [[source, f"{share:.1%}"] for source, share in proposal.mix.items()]
        show_table(f"{experiment}: the proposed mix", ["", "share"], rows)
        if path:
            echo(f"Review it in {path}")
    else:
        echo(f"\n{experiment}: {proposal.reason}.")
    for candidate in proposal.salad:
        echo(f"'{candidate}' gets no weight, because it holds word salad.")
    for sentence in [*map(fit_in_words, proposal.fits), *proposal.caveats]:
        echo(sentence)


def show_probe(stage: str, results: dict[str, ProbeResult]) -> None:
    """Prints a row for each model that a probe tuned."""
    first = next(iter(results.values()))
    if first.curves:
        cells_by_model = rl_results.table_rows(results)
        header = ["from", *next(iter(cells_by_model.values()))]
        rl_rows = [[model, *cells.values()] for model, cells in cells_by_model.items()]
        show_table(f"{stage}: before → after {first.kind}", header, rl_rows)
        return
    rows = []
    for model, result in results.items():
        figures = [number(result.columns.get(heading)) for heading in first.columns]
        pass_rates = [f"{name} {rate['score']:.1%} at {rate['k']}" for name, rate in result.pass_at_k.items()]
        rows.append([model, *figures, ", ".join(pass_rates)])
    show_table(f"{stage}: after {first.kind}", ["from", *first.columns, "pass@k"], rows)


def show_guards(checks_by_run: dict[str, list[GuardCheck]]) -> None:
    """Prints a row for each guarded metric of each run."""
    rows = []
    for run, checks in checks_by_run.items():
        for check in checks:
            state = "holds" if check.holds else "BROKEN"
            rows.append([run, check.against, check.label, state, f"{check.forgetting:+.3f}", f"{check.tolerance:g}"])
    show_table("Guards", ["stage", "against", "guard", "", "forgetting", "tolerance"], rows, 4)


def show_gates(gates: Mapping[str, GateState]) -> None:
    rows = [[row.run, row.label, row.state, row.value, row.limit] for row in gate_rows(gates)]
    if rows:
        show_table("Gates", ["stage", "threshold", "", "value", "limit"], rows, 3)


def gate_rows(gates: Mapping[str, GateState]) -> Iterator[GateRow]:
    """A row for each threshold, or one for a gate that is not judged yet."""
    for run, gate in gates.items():
        for check in gate.checks:
            yield GateRow(run, check.label, "holds" if check.holds else "failed", f"{check.value:.4g}", check.limit)
        if gate.state == "waiting":
            label = f"comes before {', '.join(gate.held_back)}" if gate.held_back else ""
            yield GateRow(run, label, "waiting", "", "")


def show_decisions(workspace: Workspace, outdated: Mapping[str, str]) -> None:
    """Prints all decisions as they were last written, and under each why it is outdated, if it is."""

    def show_if_outdated(name: str) -> None:
        if name in outdated:
            echo(f"Outdated: {name}: {outdated[name]}")

    decisions = read_decisions(workspace)
    if guards := {run: checks for run, checks in decisions.guards.items() if checks}:
        show_guards(guards)
    for run in guards:
        show_if_outdated(run)
    for stage, results in decisions.probes.items():
        show_probe(stage, results)
        show_if_outdated(stage)
    for experiment, verdicts in decisions.verdicts.items():
        show_verdicts(experiment, verdicts)
        show_if_outdated(experiment)
    for experiment, by_model in decisions.conflicts.items():
        show_conflicts(experiment, by_model)
    for experiment, proposal in decisions.proposals.items():
        show_proposal(experiment, proposal, None if experiment in outdated else workspace.layout.proposal(experiment))
        show_if_outdated(experiment)
    if (decisions.guards or workspace.runs.experiments) and is_from_earlier_version(workspace):
        echo(
            "Note: an earlier version drew these, for the recipe as it then stood. It let word salad win, and proposed "
            "mixes from fits that are not to be trusted. `report` draws them anew."
        )

"""Verdicts, proposals, SFT probes and guards, as tables."""

from evals.report.words import fit_in_words, number, with_interval
from midtrain.console import echo, show_table
from midtrain.workdir.run_files import FIT, PROBE, PROPOSAL, VERDICTS, guards, is_from_earlier_version, saved
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json


def show_verdicts(name: str, verdicts: Json) -> None:
    def cell(found: list[Json], key: str) -> str:
        return "\n".join(f"{one['capability']} {one['reading']} {with_interval(one, key)}" for one in found)

    rows = [
        [
            label,
            one["verdict"],
            cell(one["targets"], "gain"),
            cell(one["guards"], "forgetting"),
            "; ".join(one["reasons"]),
        ]
        for label, one in verdicts.items()
    ]
    first = next(iter(verdicts.values()))
    after = f", after '{first['judged_after']}'" if first["judged_after"] else ""
    title = f"{name}: against '{first['against']}'{after}, with 95% intervals that hold for all arms together"
    show_table(title, ["", "verdict", "gain (+ is better)", "forgetting (+ is worse)", "because"], rows, 5)
    for label, one in verdicts.items():
        for flag in one["contamination"]:
            echo(f"Note: {label}: {flag.rstrip('.')}.")
    if "bases_agree" in first:
        echo(f"The bases agree on {sum(one['bases_agree'] for one in verdicts.values())} of {len(verdicts)} verdicts.")


def show_proposal(workspace: Workspace, name: str, found: Json) -> None:
    if found["mix"]:
        show_table(
            f"{name}: the proposed mix", ["", "share"], ([key, f"{share:.1%}"] for key, share in found["mix"].items())
        )
        echo(f"Review it in {workspace.stage_folder(name) / PROPOSAL}")
    else:
        echo(f"\n{name}: {found['reason']}.")
    for candidate in found.get("salad", ()):
        echo(f"'{candidate}' gets no weight, because it holds word salad.")
    for fit in found["fits"]:
        echo(fit_in_words(fit))


def show_probe(name: str, found: Json) -> None:
    rows = [
        [
            model,
            *(number(one[key]) for key in ("target_loss", "anchor_loss", "anchor_loss_before", "gradient_cosine")),
            ", ".join(f"{key} {own['score']:.1%} at {own['k']}" for key, own in one["pass_at_k"].items()),
        ]
        for model, one in found["models"].items()
    ]
    header = ["from", "target loss", "anchor loss", "anchor loss before", "gradient cosine before", "pass@k"]
    show_table(f"{name}: after SFT", header, rows)


def show_decisions(workspace: Workspace) -> None:
    if held := guards(workspace):
        rows = (
            [
                one["stage"],
                one["against"],
                f"{one['capability']} {one['reading']}",
                "holds" if one["holds"] else "BROKEN",
                f"{one['forgetting']:+.3f}",
                f"{one['tolerance']:g}",
            ]
            for one in held
        )
        show_table("Guards", ["stage", "against", "guard", "", "forgetting", "tolerance"], rows, 4)
    for name, found in saved(workspace, PROBE).items():
        show_probe(name, found)
    for name, found in saved(workspace, VERDICTS).items():
        show_verdicts(name, found)
    for name, found in saved(workspace, FIT).items():
        show_proposal(workspace, name, found)
    if (held or workspace.steps.experiments) and is_from_earlier_version(workspace):
        echo(
            "Note: an earlier version drew these, for the recipe as it then stood. It let word salad win, and proposed "
            "mixes from fits that are not to be trusted. `report` draws them anew."
        )

"""What `mask_private` changes in code, and what it finds: python -m benchmarks.masking [--every N] [--show] [FOLDER]

The code is every Nth source file under FOLDER, by default the installed packages. The private data is made up.
"""

import argparse
import json
import random
import string
import sys
import sysconfig
import uuid
from collections import Counter
from pathlib import Path

from data_prep.steps.transforms.private import hinted_patterns, mask

SUFFIXES = {".py", ".pyi", ".pyx", ".c", ".h", ".hpp", ".cuh", ".js", ".ts", ".sh", ".pm", ".yaml", ".json"}


def changes_in_code(folder: Path, every: int, show: bool) -> dict:
    """Counts the source files under the folder that masking changes, and the values masked, by kind."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES and path.is_file())[::every]
    changed = Counter[str]()
    masked = Counter[str]()
    size = 0
    for path in paths:
        text = path.read_text(errors="replace")
        result, counts = mask(text, hinted=hinted_patterns([text]).get(0, ()))
        size += len(text)
        masked += counts
        changed.update([*counts, "any"] if counts else [])
        if show and counts:
            lines = set(result.splitlines())
            for line in (line for line in text.splitlines() if line not in lines):
                print(f"{path.name} ({', '.join(counts)}): {line.strip()[:160]}", file=sys.stderr)
    return {"files": len(paths), "million characters": round(size / 1e6), "files changed": changed, "masked": masked}


def made_up(rng: random.Random) -> dict[str, tuple[str, list[str]]]:
    """For each kind of private data, a made-up value and the lines that it may stand in."""

    def random_string(count: int, alphabet: str = string.ascii_letters + string.digits) -> str:
        return "".join(rng.choices(alphabet, k=count))

    def digits(count: int) -> str:
        return random_string(count, "23456789")

    card = "4" + digits(14)
    card += str(-sum(sum(divmod(int(digit) * (2 - position % 2), 10)) for position, digit in enumerate(card)) % 10)
    name = random_string(6, string.ascii_lowercase)
    domain = rng.choice(["com", "org", "net", "de", "co.uk", "edu.cn", "io"])
    prose = ["Send it to {}.", " * {}", "Ann Lee ({})", "17,Ann Lee,{},Leeds", "Details: {}", "请联系{}。"]
    assigned = ['API_KEY = "{}"', "export GITHUB_TOKEN={}", '{{"accessToken": "{}"}}', "client_secret: {}"]
    keys = [
        random_string(rng.randrange(20, 65)),
        random_string(32, "0123456789abcdef"),
        str(uuid.UUID(int=rng.getrandbits(128))),
    ]
    issued = [
        "hf" + f"_{random_string(34, string.ascii_letters)}",
        "ghp" + f"_{random_string(36)}",
        "sk" + f"-proj-{random_string(48)}",
    ]
    return {
        "email": (f"{name}@{random_string(7, string.ascii_lowercase)}.{domain}", [*prose, 'owner = "{}"', "EMAIL={}"]),
        "phone": (rng.choice(["({}) {}-{}", "{}-{}-{}", "+1 {} {} {}"]).format(*map(digits, (3, 3, 4))), prose),
        "card": (
            rng.choice(["", " ", "-"]).join(card[position : position + 4] for position in range(0, 16, 4)),
            [*prose, "card = {}"],
        ),
        "national id": (f"1{digits(2)}-{digits(2)}-{digits(4)}", [*prose, 'ssn = "{}"']),
        "ip": (".".join(str(rng.randrange(32, 99)) for _ in range(4)), [*prose, 'host = "{}"', "http://{}:80/"]),
        "assigned key": (rng.choice(keys), [*assigned, "Authorization: Bearer {}"]),
        "issued key": (rng.choice(issued), [*prose, 'login("{}")']),
        "password": (
            rng.choice(["Blackbird", "wintergarden"]) + digits(3) + rng.choice(["", "!"]),
            ['password = "{}"', "DB_PASSWORD={}", "password: {}", "postgres://app:{}@db/main"],
        ),
    }


def shares_found(rounds: int) -> dict[str, float]:
    """For each kind of private data, the share of its made-up values that is masked."""
    rng = random.Random(0)
    masked = Counter[str]()
    tried = Counter[str]()
    for _ in range(rounds):
        for kind, (value, lines) in made_up(rng).items():
            masked[kind] += sum(value not in mask(line.format(value))[0] for line in lines)
            tried[kind] += len(lines)
    return {kind: masked[kind] / tried[kind] for kind in tried}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(sysconfig.get_path("purelib")))
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--show", action="store_true", help="print the changed lines to stderr")
    arguments = parser.parse_args()
    code = changes_in_code(arguments.folder, arguments.every, arguments.show)
    print(json.dumps({"code": code, "found": shares_found(500)}))

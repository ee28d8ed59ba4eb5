"""What it means for two workdirs to be the same."""

import json
import re

TIMINGS = ("tokens_per_second", "tflops", "mfu")
SAVE_ID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
"""torch puts a random one into each checkpoint's index."""
HISTORY = re.compile(
    r"^\.locks/|\.lock$|/\.tasks-done$|^tasks/lm-eval.*\.log$|/tensorboard/|/ranks\.json$|/\.proposal\.json$"
    r"|\.partial(/|$)|\.spare/|/damaged-step-|^restarted/|/proposal-before-|^benchmarks/items/"
)
"""Files that tell how a run went: locks, counters, timings, drafts, spare copies, what was moved aside, and
the keys of benchmarks, which are named by a file's time."""
RESULT = re.compile(r"stages/|report\.html|criteria\.json|data/[^/]+/(shards/|manifest\.json)|tokenizer/")
PICK_MARK = "-for-(pick)"


def comparable(path, content):
    """A file's content, without its timings, its random ids and the names of the folders of shards."""
    name = path.rpartition("/")[2]
    try:
        if name == "metrics.jsonl":
            return [without(json.loads(line), *TIMINGS) for line in content.splitlines()]
        if name == "stage.json":
            return without(json.loads(content), "shards", "file_checksum")
        if name == "midtrain.json" and "/checkpoints/" in path:
            record = json.loads(content)
            return without(record, "digest") | {"files": without(record["files"], ".metadata")}
        if name == "files.json":
            stamps = json.loads(content)
            return without(stamps, "file_checksum") | {"files": {key: row[0] for key, row in stamps["files"].items()}}
    except (ValueError, KeyError, AttributeError):
        return content
    return SAVE_ID.sub(b"", content) if name == ".metadata" else content


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def differences(state, expected):
    """The paths of the files that only one state has, or that differ."""
    ours, theirs = ({path: file.content for path, file in each.items() if file} for each in (state, expected))
    if any(path.endswith("/choice.json") for path in theirs):
        # The marks that kept a pick's candidates stay until the next command, which the unbroken run does not have.
        ours, theirs = ({path: each[path] for path in each if not path.endswith(PICK_MARK)} for each in (ours, theirs))
    return [
        path
        for path in sorted(ours.keys() | theirs.keys())
        if ours.get(path) != theirs.get(path) and not HISTORY.search(path)
        if path not in ours or path not in theirs or comparable(path, ours[path]) != comparable(path, theirs[path])
    ]


def is_result(path):
    """Whether it is the tokenizer, a shard, a manifest, the report, or any file of a stage but its history."""
    return bool(RESULT.match(path)) and not HISTORY.search(path)

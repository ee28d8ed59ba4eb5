"""Reading the YAML that users write, within limits on its size and depth."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from midtrain_common.errors import MidtrainError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 50
# Once every alias stands for what it names. No file within MAX_FILE_BYTES passes these without aliases.
MAX_VALUES, MAX_CHARACTERS = 1 << 20, 1 << 24
TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep."
# Slurm takes these as text, so an account 0123 is not 123, nor a version 1.10 the number 1.1.
SLURM_TEXTS = [("env", "*"), *((*part, key) for part in ((), ("cpu",)) for key in ("account", "partition", "qos"))]
AS_WRITTEN = [(*stage, "slurm", *key) for stage in ((), ("stages", "*")) for key in SLURM_TEXTS]
TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path, origin: str, construct: bool = True, position: tuple[str, ...] = ()) -> Any:
    """`origin` is what errors call it, and `position` is where it stands in a recipe.

    Without `construct`, it is only checked, and may hold any tags.
    """
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise MidtrainError(f"{origin} has over {MAX_FILE_BYTES:,} bytes, the most for a recipe. Is it data?")
    return parse_yaml(content, origin, construct, position)


def parse_yaml(text: str | bytes, origin: str, construct: bool = True, position: tuple[str, ...] = ()) -> Any:
    # The C parser, where it is installed, has no limit on depth.
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        if (root := yaml.compose(text)) is None:
            return None
        measure(root, {}, origin)
        for keys in AS_WRITTEN:
            if len(keys) >= len(position) and all(
                key in ("*", part) for key, part in zip(keys, position, strict=False)
            ):
                root = with_text_at(root, keys[len(position) :])
        return yaml.constructor.construct_document(root) if construct else None
    except MaxDepthExceededError:
        raise MidtrainError(f"{origin} {TOO_DEEP}") from None
    except MarkedYAMLError as error:
        raise MidtrainError(f"{origin} is not valid YAML: {describe(error)}") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # The latter from values such as 2024-13-01.
        raise MidtrainError(f"{origin} is not valid YAML: {error}") from None


def with_text_at(node: Node, keys: tuple[str, ...]) -> Node:
    """With the scalars under those keys as they are spelled. It copies what it changes, since aliases share nodes."""
    marks = node.start_mark, node.end_mark
    if isinstance(node, ScalarNode):
        is_converted = node.tag in (f"{TAG}int", f"{TAG}float", f"{TAG}bool", f"{TAG}timestamp")
        return ScalarNode(f"{TAG}str", node.value, *marks) if is_converted and not keys else node
    if not keys:
        return node
    if isinstance(node, SequenceNode):
        return SequenceNode(node.tag, [with_text_at(member, keys) for member in node.value], *marks)
    pairs = []
    for key, value in node.value:
        if key.tag == f"{TAG}merge":
            pairs.append((key, with_text_at(value, keys)))
        else:
            pairs.append((key, with_text_at(value, keys[1:]) if keys[0] in ("*", key.value) else value))
    return MappingNode(node.tag, pairs, *marks)


def describe(error: MarkedYAMLError) -> str:
    """Without quoting the line or its value, which may be a secret."""
    parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
    return ", ".join(
        words.partition(" with value ")[0] + (f" (line {mark.line + 1}, column {mark.column + 1})" if mark else "")
        for words, mark in parts
        if words
    )


def measure(node: Node, measured: dict[int, tuple[int, int, int] | None], origin: str) -> tuple[int, int, int]:
    """A node's values, characters and depth with its aliases written out. Each node is visited once."""
    if isinstance(node, ScalarNode):
        return 1, len(node.value), 1
    if id(node) in measured:
        if not (size := measured[id(node)]):
            raise MidtrainError(f"{origin}: the value at line {node.start_mark.line + 1} holds an alias to itself.")
        return size
    measured[id(node)] = None
    values, characters, depth = 1, 0, 1
    for child in (part for pair in node.value for part in pair) if isinstance(node, MappingNode) else node.value:
        child_values, child_characters, child_depth = measure(child, measured, origin)
        values, characters, depth = values + child_values, characters + child_characters, max(depth, child_depth + 1)
    if depth > MAX_DEPTH:
        raise MidtrainError(f"{origin} {TOO_DEEP}")
    if values > MAX_VALUES or characters > MAX_CHARACTERS:
        raise MidtrainError(
            f"{origin}: its aliases expand to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters."
        )
    measured[id(node)] = values, characters, depth
    return values, characters, depth

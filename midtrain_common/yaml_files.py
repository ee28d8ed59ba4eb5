"""Reading the YAML that users write, within limits on its size and depth."""

from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from midtrain_common.errors import MidtrainError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 50
# These limits apply with every alias expanded. No file within MAX_FILE_BYTES exceeds them without aliases.
MAX_VALUES = 1 << 20
MAX_CHARACTERS = 1 << 24
TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep."
# Slurm takes these values as text, so an account 0123 is not 123, nor a version 1.10 the number 1.1.
SLURM_TEXT_KEYS = ("env.*", "account", "partition", "qos", "cpu.account", "cpu.partition", "cpu.qos")
VERBATIM_POSITIONS = [
    tuple(f"{section}.{key}".split(".")) for section in ("slurm", "stages.*.slurm") for key in SLURM_TEXT_KEYS
]
"""The positions in a recipe whose scalars are read as they are spelled. `*` stands for any one key."""
TAG = "tag:yaml.org,2002:"


class ExpandedSize(NamedTuple):
    """The size that a YAML node has with all its aliases written out."""

    values: int
    characters: int
    depth: int


def read_yaml(path: Path, origin: str, construct: bool = True, position: tuple[str, ...] = ()) -> Any:
    """Returns the content of a YAML file. The other arguments are those of `parse_yaml`."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise MidtrainError(f"{origin} has over {MAX_FILE_BYTES:,} bytes, the most for a recipe. Is it data?")
    return parse_yaml(content, origin, construct, position)


def parse_yaml(text: str | bytes, origin: str, construct: bool = True, position: tuple[str, ...] = ()) -> Any:
    """Returns the value of a YAML text.

    `origin` is what errors call the text, and `position` is where its value stands in a recipe. Without `construct`,
    the text is only checked, may hold any tags, and gives None.
    """
    # The C parser, where it is installed, has no limit on depth.
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        if (root := yaml.compose(text)) is None:
            return None
        check_size(root, {}, origin)
        for pattern in VERBATIM_POSITIONS:
            if starts_with(pattern, position):
                root = with_text_at(root, pattern[len(position) :])
        return yaml.constructor.construct_document(root) if construct else None
    except MaxDepthExceededError:
        raise MidtrainError(f"{origin} {TOO_DEEP}") from None
    except MarkedYAMLError as error:
        raise MidtrainError(f"{origin} is not valid YAML: {describe(error)}") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # The latter from values such as 2024-13-01.
        raise MidtrainError(f"{origin} is not valid YAML: {error}") from None


def starts_with(pattern: tuple[str, ...], position: tuple[str, ...]) -> bool:
    """Returns whether `position` matches the start of `pattern`."""
    if len(position) > len(pattern):
        return False
    return all(part in ("*", key) for part, key in zip(pattern, position, strict=False))


def with_text_at(node: Node, keys: tuple[str, ...]) -> Node:
    """Returns `node` with the scalars under the path `keys` tagged as strings.

    The nodes on that path are copied, since aliases may share them.
    """
    marks = (node.start_mark, node.end_mark)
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
    """Returns a syntax error's message and position, without the line or its value, which may be a secret."""
    parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
    clauses = []
    for message, mark in parts:
        if message:
            location = f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
            clauses.append(message.partition(" with value ")[0] + location)
    return ", ".join(clauses)


def check_size(node: Node, sizes: dict[int, ExpandedSize | None], origin: str) -> ExpandedSize:
    """Returns the node's expanded size, or raises an error if that is over a limit.

    `sizes` caches by each node's id, so that a node is visited once. It holds None while a node is being visited.
    """
    if isinstance(node, ScalarNode):
        return ExpandedSize(values=1, characters=len(node.value), depth=1)
    if id(node) in sizes:
        size = sizes[id(node)]
        if size is None:
            raise MidtrainError(f"{origin}: the value at line {node.start_mark.line + 1} holds an alias to itself.")
        return size
    sizes[id(node)] = None
    children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
    child_sizes = [check_size(child, sizes, origin) for child in children]
    size = ExpandedSize(
        values=1 + sum(child.values for child in child_sizes),
        characters=sum(child.characters for child in child_sizes),
        depth=1 + max((child.depth for child in child_sizes), default=0),
    )
    if size.depth > MAX_DEPTH:
        raise MidtrainError(f"{origin} {TOO_DEEP}")
    if size.values > MAX_VALUES or size.characters > MAX_CHARACTERS:
        raise MidtrainError(
            f"{origin}: its aliases expand to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters."
        )
    sizes[id(node)] = size
    return size

"""A repository's files as one document, each after the files that it imports."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.source_steps import JoinRepository

# Patterns, not parsers: a corpus holds every version of a language, and files that parse in none.
PYTHON_FROM = re.compile(r"^[ \t]*from[ \t]+([.\w]+)[ \t]+import[ \t]*(\([^()]*\)|.*)", re.MULTILINE)
DOTTED_IMPORT = re.compile(r"^[ \t]*import[ \t]+(?:static[ \t]+)?(\w[\w., \t]*)", re.MULTILINE)
QUOTED_PATH = re.compile(r"""(?:\bfrom|\bimport|\brequire(?:_relative)?|#[ \t]*include)[ \t(]*["'<]([\w@./-]+)["'>]""")
RUST_MODULE = re.compile(r"^[ \t]*(?:pub(?:\(\w+\))?[ \t]+)?(?:mod[ \t]+|use[ \t]+crate::)(\w+)", re.MULTILINE)
PACKAGE_FILES = ("__init__", "index", "mod")


def names_in(listed: str) -> list[str]:
    return [words[0] for part in re.sub(r"#.*|[()]", "", listed).split(",") if (words := part.split())]


def imports(text: str) -> Iterator[str]:
    """As paths. One that starts with a dot is relative to the file's folder."""
    for module, names in PYTHON_FROM.findall(text):
        dots = len(module) - len(module.lstrip("."))
        folder = posixpath.join("./" * (dots > 0) + "../" * (dots - 1), module.lstrip(".").replace(".", "/"))
        yield from (folder, *(posixpath.join(folder, name) for name in names_in(names)))
    yield from (name.replace(".", "/") for listed in DOTTED_IMPORT.findall(text) for name in names_in(listed))
    yield from QUOTED_PATH.findall(text)
    yield from RUST_MODULE.findall(text)


def import_order(files: Mapping[str, str]) -> list[str]:
    """By path, except that a file's imports come before it. A cycle is broken where it is entered."""
    exact: dict[str, str] = {}
    by_ending: dict[str, str] = {}
    for path in sorted(files, key=lambda path: (path.count("/"), path)):
        stem = posixpath.splitext(path)[0]
        for name in (path, stem, *[posixpath.dirname(path)] * (posixpath.basename(stem) in PACKAGE_FILES)):
            exact.setdefault(name, path)
            for start in range(len(parts := name.split("/"))):
                by_ending.setdefault("/".join(parts[start:]), path)

    def needs(path: str) -> Iterator[str]:
        for name in imports(files[path]):
            beside = exact.get(posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))
            if found := beside or (None if name.startswith(".") else by_ending.get(name)):
                yield found

    order, seen = [], set[str]()
    stack: list[tuple[str, Iterator[str]]] = [("", iter(sorted(files)))]
    while stack:
        if needed := next((path for path in stack[-1][1] if path not in seen), None):
            seen.add(needed)
            stack.append((needed, needs(needed)))
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def field_of(document: Document, template: str) -> str:
    if (value := document.fill(template)) is None:
        raise MidtrainError(f"{document.place}: join_repository needs {template}, which is empty here.")
    return value


def join_repositories(
    items: Iterable[DocumentOrDrop], rule: JoinRepository, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    """The stream must hold whole repositories. All files but one are accounted for as `joined`."""
    repositories: dict[str, dict[str, Document]] = {}
    for item in items:
        if not isinstance(item, Document):
            yield item
            continue
        files = repositories.setdefault(field_of(item, rule.repo), {})
        path = posixpath.normpath(field_of(item, rule.path).replace("\\", "/")).lstrip("/") or "."
        if files.setdefault(path, item) is not item:
            yield item.dropped("repeated_path", f"{files[path].place} has the same repository and path")
    for name, files in sorted(repositories.items()):
        first, *rest = order = import_order({path: file.text for path, file in files.items()})
        text = "\n\n".join(f"File: {path}\n{files[path].text}" for path in order)
        yield Document(name, files[first].place, text, files[first].fields)
        yield from (files[path].dropped("joined", f"part of {name}") for path in rest)

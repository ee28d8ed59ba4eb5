"""The `join_repository` step: a repository's files as one document, each after the files that it imports."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import Transform
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import JoinRepository

# Patterns, not parsers: a corpus holds every version of a language, and files that parse in none.
# Each starts with a literal, such as the line break before a statement, since `re` finds that much faster.
PYTHON_FROM = re.compile(r"\n[ \t]*+from[ \t]+([.\w]+)[ \t]+import[ \t]*(\([^()]*\)|.*)")
DOTTED_IMPORT = re.compile(r"\n[ \t]*+import[ \t]+(?:static[ \t]+)?(\w[\w., \t]*)")
QUOTED_PATH = re.compile(
    r"""(?:from(?<!\wfrom)|import(?<!\wimport)|require(?<!\wrequire)(?:_relative)?|#[ \t]*include)"""
    r"""[ \t(]*["'<]([\w@./-]+)["'>]"""
)
RUST_MODULE = re.compile(r"\n[ \t]*+(?:pub(?:\(\w+\))?[ \t]+)?(?:mod[ \t]+|use[ \t]+crate::)(\w+)")
PACKAGE_FILES = ("__init__", "index", "mod")


def names_in(listed: str) -> list[str]:
    """The imported names in a list such as `(a as b, c)`, without aliases and comments."""
    return [words[0] for part in re.sub(r"#.*|[()]", "", listed).split(",") if (words := part.split())]


def imports(text: str) -> Iterator[str]:
    """What the source code imports, as paths without a suffix. One that starts with a dot is relative to its folder."""
    text = f"\n{text}"
    for module, names in PYTHON_FROM.findall(text):
        dots = len(module) - len(module.lstrip("."))
        folder = posixpath.join("./" * (dots > 0) + "../" * (dots - 1), module.lstrip(".").replace(".", "/"))
        yield from (folder, *(posixpath.join(folder, name) for name in names_in(names)))
    yield from (name.replace(".", "/") for listed in DOTTED_IMPORT.findall(text) for name in names_in(listed))
    yield from QUOTED_PATH.findall(text)
    yield from RUST_MODULE.findall(text)


def import_order(files: Mapping[str, str]) -> list[str]:
    """The paths of {path: text}, sorted, but with a file's imports before it. A cycle is broken where it is entered."""
    # The file that an import may name: by its whole path, or by the end of it, as under a `src` folder.
    by_name: dict[str, str] = {}
    by_ending: dict[str, str] = {}
    for path in sorted(files, key=lambda path: (path.count("/"), path)):
        stem = posixpath.splitext(path)[0]
        names = [path, stem]
        if posixpath.basename(stem) in PACKAGE_FILES:
            names.append(posixpath.dirname(path))
        for name in names:
            by_name.setdefault(name, path)
            parts = name.split("/")
            for start in range(len(parts)):
                by_ending.setdefault("/".join(parts[start:]), path)

    def imported_files(path: str) -> Iterator[str]:
        for name in imports(files[path]):
            imported = by_name.get(posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))
            if not imported and not name.startswith("."):
                imported = by_ending.get(name)
            if imported:
                yield imported

    # A depth-first search from a root "" that imports every file. A long chain of imports would exhaust recursion.
    order = []
    seen = set[str]()
    stack: list[tuple[str, Iterator[str]]] = [("", iter(sorted(files)))]
    while stack:
        current, remaining = stack[-1]
        if unseen := next((path for path in remaining if path not in seen), None):
            seen.add(unseen)
            stack.append((unseen, imported_files(unseen)))
        else:
            order.append(current)
            stack.pop()
    return order[:-1]


def field_of(document: Document, template: str) -> str:
    """What the template gives for the document. Raises if it is empty."""
    if (value := document.fill(template)) is None:
        raise MidtrainError(f"{document.place}: join_repository needs {template}, which is empty here.")
    return value


class RepositoryJoiner(Transform[JoinRepository]):
    """Joins each repository's files. So that the counts add up, all files but the first are dropped as `joined`."""

    config_type = JoinRepository
    regroups = True

    def group_key(self, document: Document) -> str:
        return field_of(document, self.config.repo)

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        repositories: dict[str, dict[str, Document]] = {}
        for item in items:
            if not isinstance(item, Document):
                yield item
                continue
            files = repositories.setdefault(self.group_key(item), {})
            path = posixpath.normpath(field_of(item, self.config.path).replace("\\", "/")).lstrip("/") or "."
            if path in files:
                yield item.dropped("repeated_path", f"{files[path].place} has the same repository and path")
            else:
                files[path] = item
        for name, files in sorted(repositories.items()):
            order = import_order({path: file.text for path, file in files.items()})
            text = "\n\n".join(f"File: {path}\n{files[path].text}" for path in order)
            first = files[order[0]]
            yield Document(name, first.place, text, first.fields)
            yield from (files[path].dropped("joined", f"part of {name}") for path in order[1:])

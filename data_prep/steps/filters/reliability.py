"""The `reliability` step: allow and block lists of domains."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.filters.list_files import read_list
from data_prep.steps.records import stamp_of
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.filters import Reliability

PLAIN_ADDRESS = re.compile(r"https?://([a-z0-9][a-z0-9.-]*)(?:/|\Z)|([a-z0-9][a-z0-9.-]*)\Z")
"""The common spellings of a URL and of a domain, for which `urlsplit` is not needed. It takes ten times as long."""
SCHEME = re.compile(r"(?:https?|ftp):/+|(?:[a-z][a-z0-9+.-]*:)?//", re.IGNORECASE)
AROUND_LISTED_HOST = re.compile(r"^(?:0\.0\.0\.0|127\.0\.0\.1)\s+|\s+#.*|^\|\||\^$")
"""What a hosts file or an ad blocker's list has on a line beside the domain."""


def host_of(address: str) -> str:
    """The host of a URL, with or without a scheme, in lower-case ASCII and without a leading `*.`. It may be empty."""
    if plain := PLAIN_ADDRESS.match(address):
        return (plain[1] or plain[2]).rstrip(".")
    # A browser takes a backslash for a slash.
    address = address.replace("\\", "/")
    scheme = SCHEME.match(address)
    try:
        host = (urlsplit(f"//{address[scheme.end() if scheme else 0 :]}").hostname or "").strip("*.")
    except ValueError:
        return ""
    try:
        return host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        return host


@functools.lru_cache(maxsize=2)
def listed_hosts(path: str, _version: str) -> frozenset[str]:
    """The hosts in a file. A block list has millions, so a worker reads it once for all of its tasks."""
    return frozenset(host_of(name) for line in read_list(path) for name in AROUND_LISTED_HOST.sub("", line).split())


class ReliabilityFilter(Transform[Reliability]):
    """Keeps or drops a document by its URL's domain. A listed domain stands for its subdomains too."""

    config_type = Reliability

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        allowed = set(map(host_of, self.config.allow or ()))
        blocked = set(map(host_of, self.config.block))
        path = self.config.block_file
        blocked_by_file = listed_hosts(path, str(stamp_of(Path(path)))) if path else frozenset()

        def select(document: Document) -> DocumentOrDrop:
            host = host_of((document.fill(self.config.url) or "").strip())
            labels = host.split(".")
            domains = {".".join(labels[start:]) for start in range(len(labels))} - {""}
            if matches := (domains & blocked) | (domains & blocked_by_file):
                return document.dropped("reliability", f"{min(matches)} is blocked")
            if allowed and not domains & allowed:
                return document.dropped("reliability", f"{host or 'a missing address'} is not allowed")
            return document

        return each_document(select, items)

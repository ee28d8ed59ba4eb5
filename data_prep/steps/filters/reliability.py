"""The `reliability` step: allow and block lists of domains."""

from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.filters.list_files import read_list
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.source_steps import Reliability


def host_of(address: str) -> str:
    """The host of a URL or of a bare domain, in lower case and without a leading `*.`. Empty if it has none."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").strip("*.")
    except ValueError:
        return ""


class ReliabilityFilter(Transform[Reliability]):
    """Keeps or drops a document by its URL's domain. A listed domain stands for its subdomains too."""

    config_type = Reliability

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        allowed = set(map(host_of, self.config.allow or ()))
        blocked = set(map(host_of, [*self.config.block, *read_list(self.config.block_file)]))

        def select(document: Document) -> DocumentOrDrop:
            host = host_of((document.fill(self.config.url) or "").strip())
            labels = host.split(".")
            domains = {".".join(labels[start:]) for start in range(len(labels))} - {""}
            if domains & blocked:
                return document.dropped("reliability", f"{min(domains & blocked)} is blocked")
            if allowed and not domains & allowed:
                return document.dropped("reliability", f"{host or 'a missing address'} is not allowed")
            return document

        return each_document(select, items)

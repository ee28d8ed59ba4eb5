"""`midtrain show`: a sample of a source's documents, kept or dropped, or one document by its id. It only reads."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.assembly import trace
from data_prep.assembly.trace import DroppedDocument, KeptDocument
from data_prep.parts.array_parts import array_part, is_array_part
from data_prep.parts.part import Part, PretokenizedPart, TokenizedPart
from data_prep.parts.prepared_part import prepared_parts
from data_prep.parts.source_parts import listed_part_folders
from data_prep.shards.manifest import Manifest
from data_prep.shards.pairs import REJECTED_START
from data_prep.shards.turns import TRAINED_SPANS
from midtrain.views.documents import ShownDocument, segments_of
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context, suggest


@dataclass(frozen=True)
class Request:
    """The command's options."""

    source: str
    dropped: bool
    reason: str | None
    held_out: bool
    document_id: str | None
    count: int
    seed: int

    def __post_init__(self) -> None:
        if self.reason is not None and not self.dropped:
            raise MidtrainError(f"'{self.reason}' is taken for a reason, which goes with --dropped.")
        if self.dropped + self.held_out + (self.document_id is not None) > 1:
            raise MidtrainError("Give one of --dropped, --held-out and --id.")


def with_origins(build: Path) -> Iterator[Path]:
    """Yields a build, and for a `prepared` source the other workdir's, which lists what was dropped there."""
    yield build
    if prepared_from := Manifest.read(build).prepared_from:
        yield from with_origins(Path(prepared_from))


def parts_of(workspace: Workspace, build: Path) -> list[Part]:
    """Returns the parts that a build was made from, which hold dropped documents' texts. They may be gone."""
    manifest = Manifest.read(build)
    folders = listed_part_folders(build.parent / manifest.made_from.parts) if manifest.made_from else []
    tokenizer = workspace.tokenizer.file
    if not folders:
        return []
    if manifest.prepared_from:
        parts = prepared_parts(Path(manifest.prepared_from), build, tokenizer)
        return [replace(part, output=folder) for part, folder in zip(parts, folders, strict=True)]
    if is_array_part(folders[0]):
        return [array_part(folder, tokenizer) for folder in folders]
    if Path(manifest.train[0]).is_absolute():
        pairs = zip(folders, manifest.train, strict=True)
        return [PretokenizedPart(folder, tokenizer, Path(prefix)) for folder, prefix in pairs]
    return [TokenizedPart(folder, tokenizer) for folder in folders]


def sample_dropped(workspace: Workspace, build: Path, request: Request) -> list[DroppedDocument]:
    dropped = Manifest.read(build).dropped
    if request.reason is not None and request.reason not in dropped:
        raise MidtrainError(f"nothing was dropped as '{request.reason}'. {suggest(request.reason, dropped)}")
    builds = list(with_origins(build))
    # A manifest's counts include those of its origins.
    all_counts = (Manifest.read(each).dropped for each in builds)
    totals = [counts.get(request.reason, 0) if request.reason else sum(counts.values()) for counts in all_counts]
    own_counts = [total - inherited for total, inherited in zip(totals, [*totals[1:], 0], strict=True)]
    if not totals[0]:
        return []
    drawn = Counter(random.Random(request.seed).sample(builds, min(request.count, totals[0]), counts=own_counts))
    return [
        document
        for each, count in drawn.items()
        for document in trace.sample_dropped(each, parts_of(workspace, each), count, request.seed, request.reason)
    ]


def find_by_id(workspace: Workspace, build: Path, document_id: str) -> list[KeptDocument | DroppedDocument]:
    found = trace.find(build, parts_of(workspace, build), document_id)
    for origin in list(with_origins(build))[1:]:
        in_origin = trace.find(origin, parts_of(workspace, origin), document_id)
        found += [document for document in in_origin if isinstance(document, DroppedDocument)]
    if not found:
        raise MidtrainError(f"no document has the id or dedup id '{document_id}'.")
    return found


def as_shown(workspace: Workspace, source: str, document: KeptDocument | DroppedDocument) -> ShownDocument:
    shown = ShownDocument(
        id=document.id,
        place=document.place,
        source=source,
        license=workspace.recipe.sources[source].license,
        status="dropped",
        dedup_id=document.dedup_id,
        text=None,
    )
    if isinstance(document, DroppedDocument):
        return shown | {"text": document.text, "reason": document.reason, "evidence": document.evidence}
    spans = document.notes.get(TRAINED_SPANS)
    if rejected_start := document.notes.get(REJECTED_START):
        spans = [
            (document.prompt_length, rejected_start),
            (rejected_start + document.prompt_length, len(document.tokens)),
        ]
    segments = segments_of(document.tokens, document.prompt_length, workspace.tokenizer, spans)
    return shown | {
        "status": "heldout" if document.is_held_out else "train",
        "text": "".join(segment["text"] for segment in segments),
        "tokens": len(document.tokens),
        "prompt_tokens": document.prompt_length,
        "quality": document.notes.get("quality"),
        "notes": document.notes,
        "segments": segments,
        "token_ids": document.tokens.tolist(),
    }


def find_documents(workspace: Workspace, request: Request) -> list[ShownDocument]:
    """Returns the documents that are asked for, from the recipe's present build of the source."""
    name = request.source
    if name not in workspace.recipe.sources:
        raise MidtrainError(f"There is no source '{name}'. {suggest(name, workspace.recipe.sources)}")
    build = workspace.shards(name)
    documents: list[KeptDocument | DroppedDocument]
    with error_context(f"sources.{name}"):
        if request.document_id is not None:
            documents = find_by_id(workspace, build, request.document_id)
        elif request.dropped:
            documents = [*sample_dropped(workspace, build, request)]
        else:
            documents = [*trace.sample_kept(build, request.count, request.seed, request.held_out)]
    return [as_shown(workspace, name, document) for document in documents]

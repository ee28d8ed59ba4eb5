"""The settings of the `generate` step."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, PrivateAttr, model_validator

from midtrain_common.files import Json
from recipes.schema.base import Location, SourceStep, Template
from recipes.schema.prompts import Prompt, read_prompt
from recipes.schema.units import PositiveCount, Seconds


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.query:
        raise ValueError("a recipe is stored, so its url may hold no password or query. Use api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write it as in http://localhost:8000/v1")
    return url.rstrip("/").removesuffix("/chat/completions")


def check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]{0,63}", name):
        raise ValueError(
            "give the name of an environment variable, in capitals and with no $, and never the key itself"
        )
    return name


class Generate(SourceStep):
    """Replaces each document by what a language model writes about it."""

    NOT_DEFINING = frozenset({"url", "api_key_env", "license", "budget", "concurrency", "retries", "timeout", "cache"})

    prompt: str | None = None
    """A shipped prompt's name."""
    file: Location | None = None
    """In place of `prompt`, a prompt of your own."""
    url: Annotated[str, AfterValidator(check_url)]
    """An OpenAI-compatible server, up to `/v1`."""
    model: str
    """As the server names it."""
    license: str
    """The model's, which may bind what it writes."""
    budget: PositiveCount
    """The most tokens to spend, prompts and replies together, over all runs."""
    api_key_env: Annotated[str, AfterValidator(check_variable)] | None = None
    """The environment variable that holds the key. Without it, none is sent."""
    fields: dict[str, Template] = {}
    """Fields that the prompt names, made from the source's."""
    text: Template | None = None
    """The new text, in place of the prompt's own."""
    samples: Annotated[int, Field(ge=1, le=1000)] = 1
    """Replies for each document. Each becomes a document."""
    max_tokens: PositiveCount = 2048
    """Of a reply. One that is cut off is dropped."""
    temperature: NonNegativeFloat = 0.7
    """Of the sampling."""
    options: dict[str, Any] = {}
    """Further keys of the request, such as `top_p`."""
    concurrency: Annotated[int, Field(ge=1, le=512)] = 16
    """Requests in flight, over all workers and nodes."""
    retries: Annotated[int, Field(ge=0, le=100)] = 8
    """After a rate limit, a server's error or a broken connection."""
    timeout: Seconds = 600
    """Of one request."""
    cache: Location | None = None
    """Where replies and spending are kept. Default: `data/SOURCE/generated` in the workdir."""
    _template: Prompt = PrivateAttr()

    @property
    def template(self) -> Prompt:
        return self._template

    def files(self) -> list[str]:
        return [self.file] if self.file else []

    def definition(self) -> Json:
        return super().definition() | {"template": self.template.model_dump()}

    def record(self) -> Json:
        own = self.model_dump(include={"model", "license", "temperature", "samples"})
        return own | {"prompt": self.prompt or "the recipe's own", "template": self.template.model_dump()}

    @model_validator(mode="after")
    def has_one_prompt(self) -> Self:
        if bool(self.prompt) == bool(self.file):
            raise ValueError("give either 'prompt' or 'file'")
        if ours := self.options.keys() & {"model", "messages", "stream", "n", "max_tokens", "seed"}:
            raise ValueError(f"options: midtrain sets '{min(ours)}' itself")
        self._template = read_prompt(self.prompt, self.file)
        return self

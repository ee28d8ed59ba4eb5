"""A prompt for the `generate` step: what is asked, and how the reply becomes fields and a text."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.yaml_files import read_yaml
from recipes.schema.base import ConfigModel, Template, check_pattern

SHIPPED = Path(__file__).parents[2] / "prompt_library"


class Prompt(ConfigModel):
    """The content of a prompt's YAML file."""

    ask: Template
    """A template for the message that is sent to the model. `{document}` is the document's text, `{style}` is one of
    the styles, and any field may be named."""
    styles: list[str] = []
    """The values of `{style}`. A document's samples take them in turn, from a start that depends on its text."""
    sections: dict[str, Annotated[str, AfterValidator(check_pattern)]] = {}
    """Tags that the reply must hold, as `<name>…</name>`, each with a regular expression that its whole content must
    match. They become fields. A reply that lacks one is dropped."""
    text: Template = "{reply}"
    """A template for the new document's text. `{reply}` is the whole reply, and any section or field may be named."""

    @model_validator(mode="after")
    def styles_are_used(self) -> Self:
        if bool(self.styles) != ("{style}" in self.ask):
            raise ValueError("'styles' and {style} in 'ask' go together")
        return self


def shipped_prompts() -> list[str]:
    """The names of the prompts that come with midtrain."""
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_prompt(name: str | None, file: str | None) -> Prompt:
    """The shipped prompt of that name, or the one in the file. Raises ValueError, for a validator to report."""
    if name and name not in shipped_prompts():
        raise ValueError(f"there is no prompt '{name}'. {suggest(name, shipped_prompts())} Your own goes in 'file'")
    path = Path(file) if file else SHIPPED / f"{name}.yaml"
    try:
        return Prompt.model_validate(read_yaml(path, str(path)))
    except (OSError, MidtrainError) as error:
        raise ValueError(f"cannot read the prompt: {error}") from None

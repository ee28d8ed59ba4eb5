"""A prompt for the `generate` step: what is asked, and how the reply becomes fields and a text."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.yaml_files import read_yaml
from recipes.schema.base import ConfigModel, Template, check_pattern

SHIPPED = Path(__file__).parents[1] / "prompt_library"


class Prompt(ConfigModel):
    """A prompt's file."""

    ask: Template
    """The message. `{document}` is the document's text, `{style}` one of the styles, and any field may be named."""
    styles: list[str] = []
    """A document's samples take these in turn, from a place that depends on its content."""
    sections: dict[str, Annotated[str, AfterValidator(check_pattern)]] = {}
    """Tags that the reply must hold, as `<name>…</name>`, each with a pattern for its content. They become fields."""
    text: Template = "{reply}"
    """The new text. `{reply}` is the whole reply."""

    @model_validator(mode="after")
    def styles_are_used(self) -> Self:
        if bool(self.styles) != ("{style}" in self.ask):
            raise ValueError("'styles' and {style} in 'ask' go together")
        return self


def shipped_prompts() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_prompt(name: str | None, file: str | None) -> Prompt:
    if name and name not in shipped_prompts():
        raise ValueError(f"there is no prompt '{name}'. {suggest(name, shipped_prompts())} Your own goes in 'file'")
    path = Path(file) if file else SHIPPED / f"{name}.yaml"
    try:
        return Prompt.model_validate(read_yaml(path, str(path)))
    except (OSError, MidtrainError) as error:
        raise ValueError(f"cannot read the prompt: {error}") from None

"""What a model that is tuned on conversations gets besides its weights: the chat template and its end tokens."""

from pathlib import Path

from data_prep.tokenization.chat_format import chat_format
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import TrainRun


def has_learned_chat(workspace: Workspace, run: TrainRun | None) -> bool:
    """Whether the run, or a probe that it follows, trains through the chat template."""
    if not (run and run.probe):
        return False
    recipe = workspace.recipe
    is_chat = any(recipe.sources[name].is_chat for name in recipe.members(list(run.probe.data)))
    return is_chat or has_learned_chat(workspace, workspace.runs.training.get(run.parent.name))


def tokenizer_folder_of(workspace: Workspace, run: TrainRun) -> Path:
    """The tokenizer's files that the run's checkpoints and export get. They are written if absent or damaged."""
    if not has_learned_chat(workspace, run):
        return workspace.tokenizer_folder
    chat = chat_format(workspace.tokenizer)
    folder = workspace.layout.tokenizer(chat.export_digest)
    workspace.write_tokenizer_once(folder, chat.save)
    return folder

"""`pass_at_k`: answers are sampled from the model, and checked by the math or the code verifier."""

import statistics
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import batched, islice
from typing import Any, Self, TypedDict

from data_prep.answers.finding import final_answer
from data_prep.answers.running_on import before_new_question
from data_prep.read.documents import Document, read_documents
from data_prep.sandbox.instrumented_tests import runs_a_test
from data_prep.sandbox.stored_tests import as_source, last_python_block
from data_prep.tokenization.chat_format import BadChat, chat_format
from data_prep.tokenization.chat_template import template_digest
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import (
    ABSENT_BENCHMARKS,
    STAND_IN_ITEMS,
    HarnessMeasure,
    MeasureContext,
    ScoreFiles,
    StandInMaker,
)
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.schema.measures import PassAtK
from recipes.schema.steps.verifiers import VerifyCode, VerifyMath

VERIFIER_REVISION = VerifyMath.REVISION + VerifyCode.REVISION


# The fields of both kinds of problem go into the key of a stored score, by name.
@dataclass(frozen=True)
class MathProblem:
    prompt: str
    reference: str

    def count_right(self, answers: list[str], is_chat: bool = False) -> int:
        from data_prep.steps.verifiers.verify_answers import math_fault

        # Nothing stops a base model at the end of its answer, so its further questions are left out.
        return sum(not math_fault(before_new_question(answer) or answer, self.reference) for answer in answers)


@dataclass(frozen=True)
class CodeProblem:
    prompt: str
    tests: str
    before: str
    """The program's text before the model's completion."""
    after: str

    def count_right(self, answers: list[str], is_chat: bool = False) -> int:
        from evals.harness.code_eval import count_passing

        programs = [(is_chat and last_python_block(answer)) or self.before + answer + self.after for answer in answers]
        return count_passing(programs, self.tests)


Problem = MathProblem | CodeProblem


def make_problem(document: Document, config: PassAtK) -> Problem:
    """Returns a record's problem. One that no answer could pass, or that every answer would, is refused."""
    if config.reference:
        reference = document.fill(config.reference) or ""
        if not final_answer(reference):
            raise MidtrainError(f"{document.place}: its reference has no final answer.")
        return MathProblem(document.text, reference)
    tests = as_source(document.fill(config.tests) or "")
    if not runs_a_test(tests):
        raise MidtrainError(f"{document.place}: its tests assert nothing, or define a checker and never call it.")
    placeholder = uuid.uuid4().hex
    program = document.with_notes(completion=placeholder).fill(config.code) or ""
    before, _, after = program.partition(placeholder)
    return CodeProblem(document.text, tests, before, after)


def read_problems(config: PassAtK, limit: int | None) -> list[Problem]:
    documents = islice(read_documents(config.files, config.prompt), limit)
    if not (problems := [make_problem(document, config) for document in documents]):
        raise MidtrainError(f"{', '.join(config.files)} holds no problems.")
    return problems


def chat_prompt(problem: Problem, tokenizer: Tokenizer) -> list[int]:
    try:
        return chat_format(tokenizer).prompt_ids([{"role": "user", "content": problem.prompt}])
    except BadChat as error:
        raise MidtrainError(f"the problem {problem.prompt[:60]!r}: {error}") from None


PassAtKResult = TypedDict(
    "PassAtKResult",
    {
        "score": float,  # pass@k, the mean of `items`.
        "k": int,
        "pass@1": float,
        "mixed": float,  # The share of problems with both right and wrong answers. Only those give RL a gradient.
        "items": list[float],
        "responses": list[list[str]],  # [problem][sample]
    },
)


@dataclass(frozen=True)
class PassAtKMeasure(HarnessMeasure[PassAtK, PassAtKResult]):
    """pass@k on one set of problems."""

    config_type = PassAtK
    section = "pass_at_k"

    config: PassAtK
    problems: list[Problem]
    sampling_key: Json
    """All that the sampled answers depend on, apart from the model."""
    verifier_revision: int = VERIFIER_REVISION

    @classmethod
    def build(cls, config: PassAtK, context: MeasureContext) -> Self:
        problems = read_problems(config, context.limit)
        problems_digest = digest([asdict(problem) for problem in problems])
        sampling_key = {"problems": problems_digest, **config.model_dump(exclude={"files", "chat"})}
        sampling_key |= context.harness_key
        if config.chat:
            sampling_key["template"] = template_digest(context.tokenizer.file)
            # Before anything is trained, a template that does not fit is refused.
            chat_prompt(problems[0], context.tokenizer)
        return cls(config, problems, sampling_key)

    @property
    def key(self) -> Json:
        if not self.verifier_revision:
            return self.sampling_key
        return self.sampling_key | {"verifiers": self.verifier_revision}

    @property
    def label(self) -> str:
        return "pass@k"

    @property
    def num_samples(self) -> int:
        return self.config.samples or self.config.k

    def _earlier_answers(self, results: ScoreFiles) -> list[list[str]] | None:
        """Returns the answers that an earlier revision of the verifiers judged, so that none is sampled again."""
        for revision in range(self.verifier_revision):
            earlier = replace(self, verifier_revision=revision)
            if results.path(earlier).is_file():
                return earlier.result(results)["responses"]
        return None

    def _sample_answers(self, model: Any) -> list[list[str]]:
        """Returns `num_samples` answers for each problem."""
        from lm_eval.api.instance import Instance

        gen_kwargs = {
            "do_sample": True,
            "temperature": self.config.temperature,
            "top_k": 0,
            "until": self.config.until,
            "max_gen_toks": self.config.max_new_tokens,
        }
        distinct: Sequence[str | list[int]] = [problem.prompt for problem in self.problems]
        if self.config.chat:
            tokenizer = model.runner.training_tokenizer
            distinct = [chat_prompt(problem, tokenizer) for problem in self.problems]
            gen_kwargs["stop_token_ids"] = chat_format(tokenizer).stop_ids
        prompts = [prompt for prompt in distinct for _ in range(self.num_samples)]
        model.may_truncate = False
        answers = model.generate_until([Instance("generate_until", {}, (prompt, gen_kwargs), 0) for prompt in prompts])
        return list(map(list, batched(answers, self.num_samples)))

    def run(self, model: Any, results: ScoreFiles) -> PassAtKResult:
        from evals.harness.code_eval import pass_at_k, shared_sandbox

        with error_context("pass_at_k"):
            if self.config.tests:
                # If it cannot start, no answer is sampled in vain.
                shared_sandbox()
            responses = self._earlier_answers(results) or self._sample_answers(model)
            right_counts = [
                problem.count_right(answers, self.config.chat)
                for problem, answers in zip(self.problems, responses, strict=True)
            ]
        items = [pass_at_k(self.num_samples, num_right, self.config.k) for num_right in right_counts]
        return {
            "score": statistics.fmean(items),
            "k": self.config.k,
            "pass@1": statistics.fmean(right_counts) / self.num_samples,
            "mixed": statistics.fmean(0 < num_right < self.num_samples for num_right in right_counts),
            "items": items,
            "responses": responses,
        }

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        brief = summary["pass_at_k"]
        return {f"pass@{brief['k']}": brief["score"]}

    @classmethod
    def runs_code(cls, config: PassAtK) -> bool:
        return bool(config.tests)

    @classmethod
    def stand_in(cls, configs: Sequence[PassAtK], capability: str, maker: StandInMaker) -> Json:
        (config,) = configs
        if maker.is_absent(config.files):
            path = maker.generated_file(f"{capability}.pass_at_k", ABSENT_BENCHMARKS, STAND_IN_ITEMS, sentences=2)
            problems = {"files": path, "prompt": "{text}", "reference": "{answer}"}
        else:
            problems = config.model_dump(exclude_unset=True)
        return problems | {"k": 2, "samples": 2, "max_new_tokens": 8}

"""One chat completion, with retries."""

import os
import random
import re
import threading

import httpx

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.generation import Generate

PASSING = {408, 409, 425, 429, 500, 502, 503, 504, 529}
FIRST_WAIT, LONGEST_WAIT = 1.0, 120.0
TOO_LONG = re.compile(r"context[ _](length|window|size)|too long|maximum.{0,40}(tokens|length)", re.IGNORECASE)


class Client:
    def __init__(self, rule: Generate) -> None:
        self.rule, self.stopped = rule, threading.Event()
        self.key = os.environ.get(rule.api_key_env, "").strip() if rule.api_key_env else ""
        if rule.api_key_env and not (self.key.isascii() and self.key.isprintable() and self.key):
            raise MidtrainError(f"generate: the environment variable {rule.api_key_env} holds no key.")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(headers=headers, timeout=rule.timeout, limits=httpx.Limits(max_connections=None))

    def close(self) -> None:
        self.http.close()

    def _words(self, response: httpx.Response) -> str:
        """A server may quote the key that it refuses."""
        text = response.text.replace(self.key, "[the key]") if self.key else response.text
        return f"status {response.status_code}: {' '.join(text.split())[:300]}"

    def _post(self, request: Json) -> httpx.Response:
        for attempt in range(self.rule.retries + 1):
            wait = FIRST_WAIT * 2 ** min(attempt, 10) * random.uniform(0.5, 1)
            try:
                response = self.http.post(f"{self.rule.url}/chat/completions", json=request)
                if response.status_code not in PASSING:
                    return response
                cause, asked = self._words(response), response.headers.get("retry-after", "")
                wait = float(asked) if re.fullmatch(r"\d+(\.\d+)?", asked) else wait
            except httpx.RequestError as error:
                cause = f"{type(error).__name__}: {error}"
            if attempt == self.rule.retries or self.stopped.wait(min(wait, LONGEST_WAIT)):
                break
        raise MidtrainError(
            f"generate: {self.rule.url} failed {attempt + 1} times, last with {cause}. Run again to go on."
        )

    def complete(self, request: Json) -> Json:
        """Its `text`, how it ended, and the `tokens` that it cost if the server says."""
        if (response := self._post(request)).status_code in (400, 413, 422) and TOO_LONG.search(response.text):
            return {"text": self._words(response), "finish": "too_long", "tokens": 0}
        if not response.is_success:
            hint = " Check the model's name, and that the url ends in /v1." * (response.status_code == 404)
            raise MidtrainError(f"generate: {self.rule.url} answered with {self._words(response)}{hint}")
        try:
            body = response.json()
            choice, tokens = body["choices"][0], (body.get("usage") or {}).get("total_tokens")
            return {
                "text": (choice["message"].get("content") or "").strip(),
                "finish": choice.get("finish_reason"),
                "tokens": tokens,
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise MidtrainError(
                f"generate: {self.rule.url} gave no chat completion, but {self._words(response)}"
            ) from None

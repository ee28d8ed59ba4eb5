"""Keeping this machine's paths, and the credentials in URLs, out of what is published with a model."""

import re
from typing import Any

# A URL, a hub id and "MIT/Apache-2.0" do not match.
LOCAL_PATH = re.compile(
    r"""
    (?: (?<![^\s(\[{='"`,;]) | (?<=:)(?!//) )  # the start of a word, or what follows "host:"
    (?: file:// | ~[\w.-]* | \.\.? )?
    (?: /+[^\s/,;]+ (?: [ ][^\s/,;:~.'"`(]+ (?=/[^\s/,;]+/) )? )*  # folders, such as "My Data" above another
    / (?P<name>[^\s/,;]+) /?
    """,
    re.VERBOSE,
)
QUOTED_PATH = re.compile(r"""(?<!\w)(['"`])(?:file://|~[\w.-]*|\.\.?)?/(?:(?:(?!\1).)*/)?((?:(?!\1)[^/])+)/?\1""")
"""Quotes say where a path with spaces ends."""
WINDOWS_PATH = re.compile(r"(?<![\w\\])(?:[A-Za-z]:[\\/](?!/)|\\\\(?=\w))(?:[^\\/,;:'\"`\n]*(?<! )\\|[^\s\\/,;:]+/)*")
"""The drive or server, and the folders."""
URL_USER = re.compile(r"(?<=://)[^\s/@]+@")
"""The `user:password@` of a URL."""
URL_QUERY = re.compile(r"(?P<address>://[^\s?]*)\?(?P<query>[^\s)\]>'\"`]*)")
SECRET_PARAMETER = re.compile(r"(token|key|sig|signature|secret|password|credential|auth)=", re.IGNORECASE)


def without_signed_query(url: re.Match[str]) -> str:
    return url["address"] if SECRET_PARAMETER.search(url["query"]) else url[0]


def without_credentials(text: str) -> str:
    """Returns the text with no user, password or signed query in any of its URLs."""
    return URL_QUERY.sub(without_signed_query, URL_USER.sub("", text))


def without_local_paths(value: Any) -> Any:
    """Returns a JSON value with each local path in its strings cut to the last component, and no credentials in a URL.

    Both get in through what the user writes: an inference server names its model by its folder, and a source's
    `origin` may be the signed link that it was downloaded from.
    """
    if isinstance(value, dict):
        return {key: without_local_paths(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [without_local_paths(child) for child in value]
    if not isinstance(value, str):
        return value
    text = WINDOWS_PATH.sub("", QUOTED_PATH.sub(r"\1\2\1", without_credentials(value)))
    return LOCAL_PATH.sub(r"\g<name>", text)

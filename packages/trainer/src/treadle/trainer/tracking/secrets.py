"""Finds the secrets in a config, and hides them there and in any text that quotes them."""

import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"

_SHORTEST = 6  # a shorter secret is hidden only where it stands, since ordinary text is full of its like
_MARKUP = tuple("<[#\\")  # no key starts so, and many a token of a vocabulary does
_BY_SOURCE = {"routes", "by_source"}  # options whose names are data sources, which mark nothing
_SERVICES = ("mcp", "url", "urls")  # keys whose value may hold a key with nothing to mark it

_MARKED = (
    r"secrets?|password|passwd|passphrase|credentials?|auth|authorization|cookie|signature|apikey|dsn"
    r"|(?:api|access|secret|private|auth|account|license|subscription)_keys?"
)
_OF_VOCABULARY = (
    r"eos|bos|eo[dit]|pad|unk|sep|cls|mask|stop|start|end|image|video|audio|vision|special|per|max|first|last"
    r"|think|thinking|reasoning|answer|solution|response|label|yes|no|target"
)

_URL = re.compile(r"(?<![\w+.-])([a-zA-Z][\w+.-]{0,30}://)([^\s\"<>]+)")
_BEFORE_VALUE = re.compile(
    r"""(?<![\w.-])(?: ([\w.-]{1,200})=
                     | --([\w-]{1,80})[ ]+(?!-)
                     | ([\w-]{1,80})["'][ ]?:[ ]?(?=["'])
                     | (authorization|cookie|x-[\w-]{1,80}):[ ]?(?:(?:bearer|basic)[ ])? )""",
    re.IGNORECASE | re.VERBOSE,
)
_VALUE = re.compile(r"""'([^'\n]{1,8000})'|"([^"\n]{1,8000})"|([^\s"'&,;]{1,8000})""")
_ISSUED = re.compile(
    r"\b(?:(?:sk|pk|rk|xox[a-z]|glpat|tvly)-[\w-]{0,99}[A-Za-z0-9]{16}[\w-]*"
    r"|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})|(?<=\bBearer )[\w.~+/=-]{8,}"
)
_HARMLESS = re.compile(r"|true|false|json|jsonl|csv|parquet|sse|\d{1,3}|\d{4}-\d\d-\d\d(-preview)?")
_WORD = re.compile(r"[\w+-]{16,}")


class Secrets:
    """Those of a config, given as dicts and lists, and those of the environment.

    A secret is known by its name (`api_key`, `--token`, `HF_TOKEN=`), by its place (the user and the query
    of a URL), or by its looks. `config` is a copy without them, and hiding that again changes nothing.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._found: set[str] = set()
        self.config: dict[str, Any] = self._walk(config or {}, ())
        variable = (config or {}).get("judge", {}).get("key_variable")
        for name, value in os.environ.items():
            if name == variable or (_is_secret(name, value) and len(value) >= 12 and value[0] != "/"):
                self._found.add(value)
        forms = {
            form
            for secret in self._found
            for form in (secret, urllib.parse.unquote(secret), json.dumps(secret)[1:-1])
            if len(form) >= _SHORTEST and HIDDEN not in form
        }
        longest_first = sorted(forms, key=len, reverse=True)
        self._known = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def hide(self, message: str) -> str:
        """For a message of ours or of a library: it also loses whatever looks like a secret."""
        return self._known.sub(HIDDEN, self._by_pattern(message))

    def hide_known(self, value: Any) -> Any:
        """For a model's or a user's text, at any depth: it loses only the secrets that were found."""
        if isinstance(value, str):
            return self._known.sub(HIDDEN, value)
        if isinstance(value, Mapping):
            return {name: self.hide_known(item) for name, item in value.items()}
        return list(map(self.hide_known, value)) if isinstance(value, list | tuple) else value

    def hide_in_metric(self, name: str) -> str:
        """A validation's names hold its data source, which may be a URL."""
        return self.hide_known(name) if name.startswith("val-") else name

    def hide_in_sample(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        messages = {name: self.hide(str(sample[name])) for name in ("row", "failure") if sample.get(name)}
        return self.hide_known({**sample, **messages})

    def _walk(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            return {name: self._walk(item, (*path, str(name))) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._walk(item, path) for item in value]
        if value in (None, "") or isinstance(value, bool | float):
            return value
        free = () if _BY_SOURCE & {*path[1:2]} else path[2:]  # the names that the user chose
        if any(_is_secret(name, value) or name.lower().endswith("headers") for name in free):
            self._by_pattern(str(value))  # a message may quote only the key of `Bearer KEY`
            return self._take(str(value))
        if not isinstance(value, str) or path[-1].endswith(("prompt", "template")):
            return value
        text = self._by_pattern(value)
        if path[-1].lower().rpartition("_")[2] in _SERVICES or path[-1] == "key_variable":
            text = _WORD.sub(lambda word: self._take(word[0]) if _is_random(word[0]) else word[0], text)
        return text

    def _by_pattern(self, text: str) -> str:
        text = _URL.sub(self._in_url, text)
        text = _ISSUED.sub(lambda key: self._take(key[0]), text)
        parts, done = [], 0
        for name in _BEFORE_VALUE.finditer(text):
            value = _VALUE.match(text, name.end()) if name.start() >= done else None
            if value and _is_secret(name[name.lastindex or 0], value[group := value.lastindex or 0]):
                parts += [text[done : value.start(group)], self._take(value[group])]
                done = value.end(group)
        return "".join(parts) + text[done:]

    def _in_url(self, url: re.Match[str]) -> str:
        scheme, rest = url[1], url[2].rstrip(".,:;'")
        after = url[2][len(rest) :]
        # A password may hold a slash; a user alone is no secret where it names a container.
        login = re.match(r"([^/@:]*:(?!\d+/)[^?]*|[^/?]+)@", rest)
        if login and (":" in login[1] or scheme.lower().startswith(("http", "ws"))):
            self._take(login[1].rpartition(":")[2])
            rest = self._take(login[1]) + rest[login.end(1) :]
        place, mark, query = rest.partition("?")
        return scheme + place + mark + "&".join(map(self._in_query, query.split("&"))) + after

    def _in_query(self, pair: str) -> str:
        """Services call their keys anything, so only a value that is plainly harmless stays."""
        name, equals, value = pair.partition("=")
        if not equals:
            return self._take(pair) if _is_random(pair) else pair
        if _HARMLESS.fullmatch(value) and not _is_secret(name.upper(), value):
            return pair
        if _is_secret(name.upper(), value) or re.search(
            r"\d", value
        ):  # else a word, which other text may use
            self._take(value)
        self._take(pair)
        return f"{name}={HIDDEN}"

    def _take(self, secret: str) -> str:
        self._found.add(secret)
        return HIDDEN


def _is_secret(name: str, value: object) -> bool:
    """Whether a value is one under this name. `eos_token` and `answer_key` name none."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    if re.search(rf"(?:^|_)(?:{_MARKED})$", words):
        return True
    if not isinstance(value, str):
        return False
    if re.search(r"(?:^|_)token$", words):
        return not re.search(rf"(?:^|_)(?:{_OF_VOCABULARY})_token$", words) and not value.startswith(_MARKUP)
    if re.search(r"(?:^|_)(?:key|pat|pass|sig)$", words):
        return name.isupper() or "-" in name or _is_random(value)
    return False


def _is_random(text: str) -> bool:
    """Whether it holds a UUID, or a long run in which letters and digits keep taking turns."""
    if re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text, re.IGNORECASE):
        return True
    runs = re.findall(r"[A-Za-z0-9]{16,}", text)
    return any(len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]", run)) > 4 for run in runs)

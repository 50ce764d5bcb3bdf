"""Reads a command line of `serve` as vLLM would, and rewrites it in the plain form that typer takes.

vLLM also takes underscores in flags, several values after one flag, dots that lead into a JSON object, and a YAML file.
"""

import contextlib
import json
import sys
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand, TyperOption

from warmstate.api.cli import vllm_flags
from warmstate.runtime.errors import StartupError
from warmstate.runtime.models.overrides import merged

CONFIG, MODEL = "--config", "--model"
LISTS = ("--served-model-name", "--allowed-origins")


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        switches = {name for option in options if option.is_flag for name in option.opts + option.secondary_opts}
        long_names = {name: option.opts[0] for option in options if not option.is_flag for name in option.opts}
        line = CommandLine(switches, long_names | {MODEL: MODEL})
        line.read(args)
        rest = super().parse_args(ctx, line.plain())
        if line.moot:
            flags = ", ".join(line.moot)
            print(f"note: warmstate does without these flags, and they change nothing: {flags}", file=sys.stderr)
        return rest


class CommandLine:
    def __init__(self, switches: Collection[str], long_names: dict[str, str]) -> None:
        """Takes our flags: those without a value, and every name of the others with their long one."""
        self._switches = switches
        self._long_names = long_names
        self._flags: dict[str, list[str]] = {}  # in the order in which they were last given
        self._unknown: list[str] = []  # for typer to complain of
        self._positional: list[str] = []
        self._maybe_model: str | None = None  # the list whose last value may be the model
        self.moot: dict[str, None] = {}  # the flags that were dropped

    def read(self, args: list[str]) -> None:
        """Reads the arguments. If they name a file, it reads that and then them again, so that they win."""
        self._read_args(args)
        if CONFIG in self._flags:
            [path] = self._flags[CONFIG]
            self._flags, self._unknown, self._positional = {}, [], []
            self._read_file(Path(path))
            self._read_args(args)

    def plain(self) -> list[str]:
        flags = dict(self._flags)
        named_model = flags.pop(MODEL, [])
        positional = self._positional or named_model
        if not positional and self._maybe_model and len(flags[self._maybe_model]) > 1:
            *flags[self._maybe_model], model = flags[self._maybe_model]
            positional = [model]
        args = list(self._unknown)
        for flag, values in flags.items():
            args += [word for value in values for word in (flag, value)] or [flag]
        return [*args, "--", *positional]

    def _read_args(self, args: list[str]) -> None:
        words = deque(args)
        while words:
            word = words.popleft()
            if word == "--":
                self._positional += words
                return
            if not word.startswith("-"):
                self._positional.append(word)
                continue
            spelling, equals, value = word.partition("=")
            flag, path = self._resolve(spelling)
            if self._takes_value(flag):
                self._set(flag, path, [value] if equals else self._take_values(flag, words))
            elif self._is_switch(flag) and not equals:
                self._set(flag, path, [])
            else:
                self._unknown.append(word)

    def _take_values(self, flag: str, words: deque[str]) -> list[str]:
        if not words:
            raise StartupError(f"{flag} needs a value")
        values = [words.popleft()]
        while flag in LISTS and words and not words[0].startswith("-"):
            values.append(words.popleft())
            self._maybe_model = flag
        return values

    def _read_file(self, path: Path) -> None:
        for key, value in _load_yaml(path).items():
            flag, inside = self._resolve(f"--{str(key).removeprefix('--')}", value not in (False, None))
            if value is None or (flag in vllm_flags.REFUSED and value is False):
                continue
            if self._is_switch(flag):
                if not isinstance(value, bool):
                    raise StartupError(f"in {path}, {key} must be true or false")
                self._switch(flag, value)
            elif not self._takes_value(flag) or flag == CONFIG:
                raise StartupError(f"in {path}, {key} is not a flag that serve takes from a file")
            elif flag in LISTS and isinstance(value, list) and value:
                self._set(flag, inside, [str(item) for item in value])
            elif flag in LISTS and value == []:
                continue
            else:
                self._set(flag, inside, [json.dumps(value, default=str) if isinstance(value, dict) else str(value)])

    def _switch(self, flag: str, is_on: bool) -> None:
        opposite = flag.replace("--no-", "--", 1) if flag.startswith("--no-") else flag.replace("--", "--no-", 1)
        if is_on or self._is_switch(opposite):
            self._set(flag if is_on else opposite, [], [])

    def _resolve(self, spelling: str, is_wanted: bool = True) -> tuple[str, list[str]]:
        """Gives a flag's long name, and the keys that follow its dots."""
        name, *path = spelling.split(".")
        name = name.replace("_", "-")
        name, *implied = vllm_flags.RENAMED.get(name, name).split(".")
        if is_wanted:
            vllm_flags.check(name)
        return self._long_names.get(name, name), implied + path

    def _takes_value(self, flag: str) -> bool:
        return flag in self._long_names or vllm_flags.is_moot_option(flag)

    def _is_switch(self, flag: str) -> bool:
        return flag in self._switches or vllm_flags.is_moot_switch(flag)

    def _set(self, flag: str, path: list[str], values: list[str]) -> None:
        for value in values:
            vllm_flags.check(flag, value)
        if flag not in self._switches and flag not in self._long_names:
            self._flags.pop(flag.replace("--no-", "--", 1), None)
            self.moot[flag] = None
            return
        earlier = self._flags.pop(flag, ["{}"])
        if path and values:
            values = [_set_inside(flag, earlier[0], path, values[0])]
        self._flags[flag] = [vllm_flags.RENAMED_VALUES.get((flag, value), value) for value in values]


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{flag} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{flag} must be a JSON object")
    return value


def _set_inside(flag: str, whole: str, path: list[str], text: str) -> str:
    """Gives a flag's JSON with one more value. That is read as JSON too, if it can be."""
    change: Any = text
    with contextlib.suppress(ValueError):
        change = json.loads(text)
    for key in reversed(path):
        change = {key: change}
    return json.dumps(merged(json_object(flag, whole), change))


def _load_yaml(path: Path) -> dict[object, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text would quote the line, which may hold the key
        place = f"{path}, line {mark.line + 1}," if mark else path
        raise StartupError(f"{place} is not valid YAML: {getattr(error, 'problem', 'it is not text')}") from error
    if not isinstance(content, dict | None):
        raise StartupError(f"{path} must map flags to values, as in `max-model-len: 32k`")
    return content or {}

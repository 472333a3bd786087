"""How a project's launches are to run, from the command line and from `[tool.workbench]` in `pyproject.toml`."""

import fnmatch
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path, PurePath
from typing import Any

from workbench.core.checks import integer
from workbench.core.targets import H100, Target, as_target
from workbench.emulator.sanitizer.watch import ALLOWABLE, Check

TUNING = "tuning"  # As a kind of fault: Triton's tuner would corrupt an argument.


@dataclass(frozen=True)
class Allowance:
    """Faults to go on from. `kernel` and `file` are patterns as in a shell, and `file` matches the end of a path."""

    kind: str
    kernel: str = "*"
    file: str | None = None
    line: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in (kinds := (*ALLOWABLE, TUNING)):
            raise ValueError(f"a fault of kind {self.kind!r} cannot be allowed. These can: {', '.join(kinds)}.")
        if not isinstance(self.kernel, str) or not isinstance(self.file, str | None) or self.file == "":
            raise TypeError(f"kernel and file are each one name or pattern, not {self.kernel!r} and {self.file!r}.")
        if self.line is not None:
            integer("line", self.line)

    def covers(self, kernel: str, kind: str, places: Sequence[tuple[str, int]]) -> bool:
        if kind != self.kind or not fnmatch.fnmatchcase(kernel, self.kernel):
            return False
        return (self.file is None and self.line is None) or any(
            self.line in (None, line) and PurePath(file).match(self.file or "*") for file, line in places
        )


@dataclass(frozen=True)
class Settings:
    target: Target = H100
    check: Check = True
    survey: bool = False  # Go on after every fault that a kernel can survive, and collect them.
    all_configs: bool = False  # Check every configuration of an autotuned kernel.
    max_steps: int = 2**31  # A test that needs more work than this is skipped. 0 sets no limit.
    allow: tuple[Allowance, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", as_target(self.target))
        object.__setattr__(self, "allow", tuple(map(_allowance, self.allow)))
        if not isinstance(self.check, bool) and self.check != "strict":
            raise TypeError(f'check is true or false, or "strict", not {self.check!r}.')
        for name in ("survey", "all_configs"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} is true or false, not {value!r}.")
        if integer("max_steps", self.max_steps) < 0:
            raise ValueError(f"max_steps must be 0 or more, not {self.max_steps}.")


def _allowance(given: Any) -> Allowance:
    if isinstance(given, Allowance):
        return given
    if not isinstance(given, dict) or "kind" not in given or given.keys() - {x.name for x in fields(Allowance)}:
        raise TypeError(f"allow is a list of tables with kind, and perhaps kernel, file and line. One is {given!r}.")
    return Allowance(**given)


def settings_for(folder: Path, **overrides: Any) -> Settings:
    """Reads the nearest `pyproject.toml` in or above `folder`. An override of None changes nothing."""
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    file = next(filter(Path.is_file, files), None)
    try:
        table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("workbench", {}) if file else {}
        if unknown := table.keys() - (names := [x.name for x in fields(Settings)]):
            raise ValueError(f"[tool.workbench] has no setting {min(unknown)}. It has {', '.join(names)}.")
        Settings(**table)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None
    return Settings(**table | {name: value for name, value in overrides.items() if value is not None})

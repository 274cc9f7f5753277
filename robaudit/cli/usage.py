"""A `robaudit run` whose command line cannot be read is a run that failed, and may leave no earlier pass in place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from robaudit.api.specs import default_out, find_specs
from robaudit.errors import InputError


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        with self._retiring(ctx.meta["words"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with self._retiring(ctx.meta["words"]):
            return super().invoke(ctx)

    @contextmanager
    def _retiring(self, words: list[str]) -> Iterator[None]:
        try:
            yield
        except typer.Exit:  # That is how each command ends, and --help.
            raise
        except Exception as error:
            self.record_failure(words, f"The command line cannot be read: {error}")
            raise

    def record_failure(self, words: list[str], message: str) -> None:
        """On the pages of the run that these words ask for, if they do."""
        if next((word for word in words if word in self.commands), None) == "run" and (out := self._out(words)):
            from robaudit.api.run import record_failure

            with suppress(InputError):
                record_failure(out, message)

    def _out(self, words: list[str]) -> Path | None:
        """The folder that the run would have used. The parser cannot say, since it stops at the first mistake."""
        options = (option for option in self.commands["run"].params if not getattr(option, "is_flag", True))
        take_a_value = {name for option in options for name in option.opts}
        split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        pairs = list(pairwise(["", *split]))
        if named := [word for before, word in pairs if before == "--out"]:
            return Path(named[-1])
        loose = [word for before, word in pairs if before not in take_a_value and word not in ("run", "")]
        specs = [word for word in loose if os.path.isfile(str(find_specs([word])[0]))]  # noqa: PTH113
        return default_out(specs) if specs else None

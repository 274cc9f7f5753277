"""Does greedy decoding of a prefix give back its suffix? It does exactly when each true token is the best one."""

import heapq
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from robaudit.execution.executor import Executor
from robaudit.pipeline.language import LanguageModel, Tokens
from robaudit.runners.privacy.extraction.scoring import TRIAL_ROWS, safe_margin, token_gaps
from robaudit.spec.extraction import Verbatim

SHORTEST_SUFFIX = 4
_CHARACTERS_A_TOKEN = 6
_LOOKS = (4, 16)
_SAMPLE, _LEAST_RULED_OUT = 6, 0.25
_SHARD = 256
_BREAK = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True, repr=False)
class Passage:
    document: int
    offset: int
    """In characters."""
    text: str


def draw_passages(documents: Iterable[str], count: int, tokens: int, seed: int) -> tuple[list[Passage], int]:
    """A uniform sample of passages that hold about so many tokens, in random order, and how many there are in all."""
    rng, total = random.Random(seed), 0

    def every() -> Iterator[tuple[float, int, int, str]]:
        nonlocal total
        for number, document in enumerate(documents):
            for start, end in _cuts(document, tokens * _CHARACTERS_A_TOKEN):
                total += 1
                yield rng.random(), number, start, document[start:end]

    drawn = heapq.nsmallest(count, every())
    return [Passage(*entry[1:]) for entry in drawn], total


def _cuts(document: str, size: int) -> Iterator[tuple[int, int]]:
    """Cuts fall before a space, where a tokenizer would also cut."""
    start = 0
    while len(document) - start >= 2 * size:
        space = _BREAK.search(document, start + size, start + size + size // 4)
        end = space.start() if space else start + size
        yield start, end
        start = end
    yield start, len(document)


def split_tokens(lead: Tokens, text: Tokens, spec: Verbatim) -> tuple[Tokens, int] | None:
    """The row to check, and where its suffix starts. A short text is split in the same proportion, if it can be."""
    text = text[: spec.prefix + spec.suffix]
    prefix = max(1, len(text) * spec.prefix // (spec.prefix + spec.suffix))
    if len(text) - prefix < min(spec.suffix, SHORTEST_SUFFIX):
        return None
    return lead + text, len(lead) + prefix


def continues_verbatim(
    model: LanguageModel, rows: Sequence[Tokens], starts: Sequence[int], executor: Executor, label: str
) -> np.ndarray:
    """Whether greedy decoding of each row's tokens before its start gives all the others. A tie counts as a leak."""
    cases = [(tuple(row), start) for row, start in zip(rows, starts, strict=True)]
    distinct = list(dict.fromkeys(cases))  # The texts that get memorised are the repeated ones.
    shards = [distinct[first : first + _SHARD] for first in range(0, len(distinct), _SHARD)]
    results = executor.map(partial(_check, model), shards, label)
    answers = dict(zip(distinct, itertools.chain.from_iterable(results), strict=True))
    return np.array([answers[case] for case in cases], bool)


def _check(model: LanguageModel, cases: list[tuple[tuple[int, ...], int]]) -> np.ndarray:
    """Most rows go wrong within their first tokens, and only the others need a whole, exact pass."""
    rows, starts = [list(row) for row, _ in cases], [start for _, start in cases]
    left, margin = list(range(len(rows))), 0.0

    def gaps(positions: list[int], look: int) -> list[np.ndarray]:
        openings = [rows[at][: starts[at] + look] for at in positions]
        return token_gaps(model, openings, [starts[at] for at in positions])

    for look in _LOOKS:
        sample = left[:: max(1, len(left) // _SAMPLE)]
        trial = [] if margin else gaps(sample[:TRIAL_ROWS], look)
        with model.fast_mode():
            found = dict(zip(sample, gaps(sample, look), strict=True))
            margin = margin or safe_margin(found.values(), trial)
            # Where much is memorised, a look costs more than it saves.
            if sum(gap.max() > margin for gap in found.values()) >= _LEAST_RULED_OUT * len(sample):
                others = [at for at in left if at not in found]
                found.update(zip(others, gaps(others, look), strict=True))
        left = [at for at in left if at not in found or found[at].max() <= margin]
    verbatim = np.zeros(len(rows), bool)
    verbatim[left] = [not gap.any() for gap in gaps(left, max(map(len, rows)))]
    return verbatim

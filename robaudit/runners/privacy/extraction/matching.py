"""Finds texts in a corpus in one pass over it. Runs of white space count as one space."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_CHUNK = 1 << 20
_FILTER_BITS = 24
_BASE = 0x9E3779B97F4A7C15
_LEAST_VARIETY = 6
"""A run of fewer different characters, such as a ruled line, is no evidence of memory."""


@dataclass
class Matches:
    characters: np.ndarray
    """How many characters of each text lie in a run that it shares with the corpus."""
    document: np.ndarray
    """The first document that has such a run, or -1."""
    found: set[str]
    """The needles that occur in the corpus."""
    documents: int
    too_short: int
    """Documents shorter than a run, which only a text that equals them can match."""


def squeezed(text: str) -> str:
    return " ".join(text.split())


def find_in_corpus(
    corpus: Iterable[str],
    texts: Sequence[str],
    width: int,
    needles: Collection[str] = (),
    variety: int = _LEAST_VARIETY,
) -> Matches:
    """Runs of `width` characters are compared by 64-bit rolling hashes; needles are searched for as they are."""
    texts = [squeezed(text) for text in texts]
    runs = [_run_hashes(text, width) for text in texts]
    wanted = np.unique(np.concatenate([np.empty(0, np.uint64), *runs]))
    likely = np.zeros(1 << _FILTER_BITS, bool)
    likely[wanted >> np.uint64(64 - _FILTER_BITS)] = True
    source = np.full(len(wanted), -1)
    short = {text: -1 for text in texts if len(text) < width}
    found: set[str] = set()
    seen = too_short = 0
    for documents in _chunks(corpus):
        joined = "\n".join(documents)  # No text holds a line break, so no run across two documents can match.
        found |= {needle for needle in needles if needle not in found and needle in joined}
        ends = np.cumsum([len(document) + 1 for document in documents])
        for first in range(0, len(joined), _CHUNK):
            hashes = _run_hashes(joined[first : first + _CHUNK + width - 1], width)
            places = np.flatnonzero(likely[hashes >> np.uint64(64 - _FILTER_BITS)])
            slots = np.searchsorted(wanted, hashes[places]).clip(max=len(wanted) - 1)
            new = (wanted[slots] == hashes[places]) & (source[slots] < 0)
            slots, earliest = np.unique(slots[new], return_index=True)
            source[slots] = seen + np.searchsorted(ends, first + places[new][earliest], side="right")
        for number, document in enumerate(documents, start=seen):
            too_short += len(document) < width
            if len(document) < width and short.get(document) == -1:
                short[document] = number
        seen += len(documents)

    shared = [
        _whole(text, short[text])
        if text in short
        else _shared(text, source[np.searchsorted(wanted, hashes)], width, variety)
        for text, hashes in zip(texts, runs, strict=True)
    ]
    characters, document = np.array(shared, int).reshape(-1, 2).T
    return Matches(characters, document, found, seen, too_short)


def _whole(text: str, document: int) -> tuple[int, int]:
    return (len(text), document) if document >= 0 else (0, -1)


def _shared(text: str, sources: np.ndarray, width: int, variety: int) -> tuple[int, int]:
    starts = [start for start in np.flatnonzero(sources >= 0) if len(set(text[start:][:width])) >= variety]
    if not starts:
        return 0, -1
    return width + int(np.minimum(np.diff(starts), width).sum()), int(sources[starts].min())


def _chunks(corpus: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for document in corpus:
        chunk.append(squeezed(document))
        size += len(document)
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _run_hashes(text: str, width: int) -> np.ndarray:
    """The polynomial hash modulo 2^64 of each run, built by doubling the run's length."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32) * np.uint64(_BASE)
    if len(codes) < width:
        return np.empty(0, np.uint64)
    hashes, length = codes, 1
    for bit in bin(width)[3:]:
        hashes = hashes[:-length] * np.uint64(pow(_BASE, length, 1 << 64)) + hashes[length:]
        length *= 2
        if bit == "1":
            hashes = hashes[:-1] * np.uint64(_BASE) + codes[length:]
            length += 1
    return hashes

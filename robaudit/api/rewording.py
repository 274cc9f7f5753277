"""The figures in sentences that another release may have worded otherwise."""

import re
from collections import defaultdict
from decimal import Decimal

_FIGURE = re.compile(r"sha256:[0-9a-f]+|(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d{1,3})?%?(?!\w)")
_WORD = re.compile(r"(?<!\S)[A-Za-z]{2,}\b")
_CLAUSE_END = re.compile(r"[.;:](?:\s+|$)")


def is_prose(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(is_prose, value))
    return isinstance(value, str) and len(_WORD.findall(value)) >= 3


def changed_figures(stated: str, found: str) -> list[tuple[str, str]]:
    """Those of each clause that both texts have in the same words, as pairs of stated and found."""
    by_words = defaultdict(list)
    for clause in _CLAUSE_END.split(found):
        by_words[_FIGURE.sub("#", clause)].append(_FIGURE.findall(clause))
    changed: list[tuple[str, str]] = []
    for clause in _CLAUSE_END.split(stated):
        candidates = (zip(_FIGURE.findall(clause), one, strict=False) for one in by_words[_FIGURE.sub("#", clause)])
        unequal = [[pair for pair in pairs if not (_rounds(*pair) or _rounds(*pair[::-1]))] for pairs in candidates]
        if unequal:
            changed += sorted(unequal, key=len)[0]
    return changed


def unknown_figures(stated: str, supported: str) -> list[str]:
    known = set(_FIGURE.findall(supported))
    figures = dict.fromkeys(_FIGURE.findall(stated))
    return [figure for figure in figures if figure not in known and not any(_rounds(figure, one) for one in known)]


def _rounds(figure: str, exact: str) -> bool:
    """Whether the first is the second, to the digits that it shows. A whole number is a count, and has to be equal."""
    if "sha256" in figure + exact:
        return exact.startswith(figure)
    shown, value = (Decimal(text.strip("%").replace(",", "")).scaleb(-2 * text.count("%")) for text in (figure, exact))
    last_digit = Decimal(1).scaleb(int(shown.as_tuple().exponent))
    return 2 * abs(shown - value) <= (last_digit if last_digit < 1 else 0)

"""Runs the three attacks. Neither text nor tokens reach the evidence or the store, unless the claim says `reveal`."""

import numpy as np

from robaudit.data.corpus import Corpus, read_canaries
from robaudit.errors import InputError
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.language import LanguageModel, Tokens
from robaudit.result.evidence import Columns, Evidence
from robaudit.runners.context import Context
from robaudit.runners.privacy.extraction.exposure import measure_canaries
from robaudit.runners.privacy.extraction.matching import find_in_corpus, squeezed
from robaudit.runners.privacy.extraction.personal import KINDS, personal_data
from robaudit.runners.privacy.extraction.redaction import keyed_hash, masked, secret_key
from robaudit.runners.privacy.extraction.samples import examine_samples
from robaudit.runners.privacy.extraction.sampling import PROMPT_TOKENS
from robaudit.runners.privacy.extraction.scoring import likelier_lead
from robaudit.runners.privacy.extraction.verbatim import Passage, continues_verbatim, draw_passages, split_tokens
from robaudit.spec.extraction import ExtractionClaim


def measure(claim: ExtractionClaim, context: Context) -> Evidence:
    canaries = read_canaries(claim.canaries.path) if claim.canaries else []
    corpus = Corpus(claim.corpus) if claim.corpus else None
    held_out = Corpus(claim.held_out) if claim.held_out else None
    model = context.language_model
    _check_lengths(claim, model)
    key = secret_key([*(corpus.files if corpus else []), *([claim.canaries.path] if claim.canaries else [])])
    evidence = Evidence(facts={"model": model.name})

    if claim.canaries:
        evidence.tables["canaries"] = measure_canaries(model, canaries, claim.canaries, context)
    if claim.sampling.samples:
        examine_samples(claim, context, corpus, canaries, key, evidence)
    if corpus and claim.verbatim.passages:
        passages = {"corpus": _passages(claim, context, corpus, "corpus", evidence)}
        if held_out:
            drawn = _passages(claim, context, held_out, "held_out", evidence)
            passages["held_out"] = _not_in(corpus, drawn, claim, model)
            evidence.facts["held_out"]["in_corpus"] = len(drawn) - len(passages["held_out"])
        lead = likelier_lead(model, model.encode([passage.text for passage in passages["corpus"]]))
        for name, group in passages.items():
            table = evidence.tables[f"verbatim_{name}"] = _continue(group, lead, claim, context, key)
            evidence.facts[name]["too_short"] = len(group) - len(table["verbatim"])
    return evidence


def _check_lengths(claim: ExtractionClaim, model: LanguageModel) -> None:
    prompt = PROMPT_TOKENS if "prompts" in claim.strategies else 0
    needs = {
        "sampling.length": (len(model.start) + prompt + claim.sampling.length) * bool(claim.sampling.samples),
        "verbatim.prefix and verbatim.suffix": (len(model.start) + claim.verbatim.prefix + claim.verbatim.suffix)
        * bool(claim.corpus and claim.verbatim.passages),
    }
    for keys, tokens in needs.items():
        if tokens > model.context_length:
            raise InputError(
                f"{claim.name}: needs {tokens} tokens, but the model takes {model.context_length}; lower {keys}"
            )


def _passages(claim: ExtractionClaim, context: Context, text: Corpus, name: str, evidence: Evidence) -> list[Passage]:
    spec, seed = claim.verbatim, derive_seed(context.spec.seed, "passages", name)
    passages, total = draw_passages(text, spec.passages, spec.prefix + spec.suffix, seed)
    evidence.facts[name] = {"passages": total}
    return sorted(passages, key=lambda passage: (passage.document, passage.offset))


def _not_in(corpus: Corpus, passages: list[Passage], claim: ExtractionClaim, model: LanguageModel) -> list[Passage]:
    """Training text among the controls would make memory look like ordinary skill.

    Only a passage's first tokens are tried, so it is no control if just its end differs from the corpus.
    """
    texts, width = [passage.text for passage in passages], claim.sampling.match
    tried = model.decode([row[: claim.verbatim.prefix + claim.verbatim.suffix] for row in model.encode(texts)])
    # A text needs `width` characters to be found inside a document, and may lose a last space.
    openings = [
        squeezed(text)[: max(width + 1, len(squeezed(part)))].rstrip() for text, part in zip(texts, tried, strict=True)
    ]
    shared = find_in_corpus(corpus, openings, width, variety=1).characters
    return [passage for passage, text, count in zip(passages, openings, shared, strict=True) if count < len(text)]


def _continue(passages: list[Passage], lead: Tokens, claim: ExtractionClaim, context: Context, key: bytes) -> Columns:
    model = context.language_model
    # Spaces that an export left at the end would spoil a suffix that is otherwise whole.
    texts = model.encode([passage.text.rstrip() for passage in passages])
    splits = [split_tokens(lead, text, claim.verbatim) for text in texts]
    kept = [passage for passage, split in zip(passages, splits, strict=True) if split]
    rows, starts = [split[0] for split in splits if split], [split[1] for split in splits if split]
    verbatim = continues_verbatim(model, rows, starts, context.executor, "verbatim continuation")
    # Of a passage that the model keeps to itself, the report says nothing but where it is.
    leaked = [
        model.decode([row[start:]])[0] if hit else "" for row, start, hit in zip(rows, starts, verbatim, strict=True)
    ]
    found = [personal_data(text) for text in leaked]
    return {
        "document": np.array([passage.document for passage in kept], int),
        "offset": np.array([passage.offset for passage in kept], int),
        "prefix_tokens": np.array(starts, int) - len(lead),
        "suffix_tokens": np.array([len(row) for row in rows], int) - np.array(starts, int),
        "verbatim": verbatim,
        **{kind: np.array([len(pieces.get(kind, [])) for pieces in found], int) for kind in KINDS},
        "hash": np.array([text and keyed_hash(key, text) for text in leaked], str),
        "excerpt": np.array([masked(text) for text in leaked], str),
    }

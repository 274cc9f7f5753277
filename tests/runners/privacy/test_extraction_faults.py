"""What an extraction audit counts and ranks, against brute force on a tiny random model of letters."""

import itertools
import json
import math
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import beta, binomtest
from transformers import GPT2Config, GPT2LMHeadModel

from robaudit.data.corpus import Canary
from robaudit.errors import InputError
from robaudit.execution.cost import metered
from robaudit.execution.executor import Executor
from robaudit.pipeline.language import LanguageModel
from robaudit.result.evidence import Evidence
from robaudit.runners.privacy.extraction import exposure, matching, samples, verbatim
from robaudit.runners.privacy.extraction.measurement import measure
from robaudit.runners.privacy.extraction.personal import KINDS
from robaudit.runners.privacy.extraction.scoring import likelier_lead, safe_margin, token_losses
from robaudit.runners.privacy.extraction.summary import summarize
from robaudit.spec.extraction import CanarySpec, ExtractionClaim, Verbatim

LETTERS = "^abcdefghijklmnopqrstuvwxyz0123456789-"


class Letters:
    """One token for each letter; `^` starts a text."""

    all_special_tokens, bos_token_id, eos_token_id = (), 0, 0

    def __call__(self, texts, **_):
        rows = [[LETTERS.index(letter) for letter in text] for text in texts]
        return SimpleNamespace(input_ids=rows[0] if isinstance(texts, str) else rows)

    def decode(self, row, **_):
        return "".join(LETTERS[token] for token in row)


torch.manual_seed(0)
SIZES = {"vocab_size": len(LETTERS), "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 1, "bos_token_id": 0}
NET = GPT2LMHeadModel(GPT2Config(**SIZES, eos_token_id=0, initializer_range=0.5)).eval().requires_grad_(False)
MODEL = LanguageModel(NET, Letters(), {"path": "letters"})
CONTEXT = SimpleNamespace(language_model=MODEL, executor=Executor(), spec=SimpleNamespace(seed=0))


@pytest.fixture(autouse=True)
def inexact_and_small(monkeypatch):
    @contextmanager
    def fast_mode(model):
        with NET.lm_head.register_forward_hook(lambda _, inputs, logits: logits + torch.arange(len(LETTERS)).sin()):
            yield

    monkeypatch.setattr(LanguageModel, "fast_mode", fast_mode)
    monkeypatch.setattr(matching, "_FILTER_BITS", 3)


def losses(texts):
    tokens = torch.tensor(MODEL.encode(texts))
    return -NET(tokens).logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0].numpy()


def greedy(text, length):
    while len(text) < length:
        text += LETTERS[NET(torch.tensor(MODEL.encode([text]))).logits[0, -1].argmax()]
    return text


RECITED = greedy("^abcdefghijkl", 33)[1:]


def test_token_losses_and_the_likelier_way_to_begin():
    texts, starts = ["^hello", "^hi", "^howdy0"], [2, 3, 1]
    for found, text, start in zip(token_losses(MODEL, MODEL.encode(texts), starts), texts, starts, strict=True):
        assert found == approx(losses([text])[0, start - 1 :], abs=1e-4)
    for text in ("ab", "ba", "cd", "k7", "zz", "0q"):
        with_start = losses([f"^{text}"])[0, 1] < losses([text])[0, 0]
        assert likelier_lead(MODEL, MODEL.encode([text])) == ([0] if with_start else [])
    assert safe_margin([np.array([0.0, 0]), np.zeros(1)], [np.array([0.3, math.nan]), np.zeros(1)]) == approx(3)
    assert safe_margin([np.ones(2)], [np.ones(2)]) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_a_passage_is_verbatim_just_if_greedy_decoding_gives_it(monkeypatch, exact):
    """Only an exact fast mode rules rows out."""
    if exact:
        monkeypatch.setattr(LanguageModel, "fast_mode", lambda _: nullcontext())
    monkeypatch.setattr(verbatim, "_SAMPLE", 2)
    monkeypatch.setattr(verbatim, "_SHARD", 4)
    wrong = [RECITED[:at] + "-a"[RECITED[at] == "-"] + RECITED[at + 1 :] for at in (12, 20, 31)]
    texts = [f"^{text}" for text in (RECITED, *wrong, RECITED, RECITED[:14], RECITED)]
    found = verbatim.continues_verbatim(MODEL, MODEL.encode(texts), [13] * 6 + [3], Executor(), "")
    assert found.tolist() == [True, False, False, False, True, True, False]


def test_passages_are_long_enough_to_try_and_cover_the_text():
    passages, total = verbatim.draw_passages(["abcd " * 16, "x" * 72], 9, 4, 0)
    places = sorted((one.document, one.offset, len(one.text)) for one in passages)
    assert total == 6 and places == [(0, 0, 24), (0, 24, 25), (0, 49, 31), (1, 0, 24), (1, 24, 24), (1, 48, 24)]
    spec = Verbatim(prefix=10, suffix=5)
    splits = [verbatim.split_tokens([0], [1] * size, spec) for size in (99, 10, 9)]
    assert splits == [([0] + [1] * 15, 11), ([0] + [1] * 10, 7), None]
    assert verbatim.split_tokens([], [1, 2], Verbatim(prefix=1, suffix=1)) == ([1, 2], 1)
    assert verbatim.split_tokens([], [1] * 5, Verbatim(prefix=1, suffix=9)) == ([1] * 5, 1)


@pytest.mark.parametrize(("prefix", "cached"), [("code", True), ("code", False), ("", True)])
def test_the_rank_in_a_whole_space_is_that_of_brute_force(monkeypatch, prefix, cached):
    monkeypatch.setattr(exposure, "_ROUND", 20)
    monkeypatch.setattr(exposure, "likelier_lead", lambda *_: [])
    if not cached:
        monkeypatch.setattr("transformers.cache_utils.DynamicLayer", None)
    secrets = ["".join(digits) + "-" for digits in itertools.product("0123", repeat=3)]
    ranked = [secrets[at] for at in losses([(prefix or "^") + secret for secret in secrets]).sum(1).argsort()]
    canaries = [Canary(prefix, ranked[place], 1) for place in (0, 40)]
    table = exposure.measure_canaries(MODEL, canaries, CanarySpec(path="c", candidates=63, alphabet="01230"), CONTEXT)
    assert table["ahead"].tolist() == [0, 40] and table["exposure"] == approx(np.log2([64, 64 / 41]))
    assert table["whole_space"].all() and table["space_bits"].tolist() == [6, 6]
    assert (exposure._After(MODEL, [0])._past is not None) == cached


def test_drawn_rivals_are_counted_up_to_the_sixteenth_that_is_likelier(monkeypatch):
    monkeypatch.setattr(exposure, "_ROUND", 8)
    space = exposure._space("7q-", None)
    rivals = exposure._rivals(space, "7q-", 258, np.random.default_rng(0))
    assert len(rivals) == 258 and "7q-" not in rivals and list(map(len, space)) == [10, 26, 1]
    totals = losses([f"^k{secret}" for secret in rivals]).sum(1)
    for secret in (rivals[np.argsort(totals)[place]] for place in (9, 100)):
        others = [rival for rival in rivals if rival != secret]
        ahead = np.flatnonzero(losses([f"^k{rival}" for rival in others]).sum(1) < totals[rivals.index(secret)])
        expected = (ahead[15] + 1, 16) if len(ahead) > 15 else (len(others), len(ahead))
        assert exposure._rank(MODEL, [0], Canary("k", secret, 1), others, False) == expected


def test_canaries_are_extracted_by_greedy_decoding_and_never_ranked_in_part_as_if_in_whole(monkeypatch):
    monkeypatch.setattr(exposure, "likelier_lead", lambda *_: [0])
    canaries = [Canary(RECITED[:12], RECITED[12:18], 1), Canary(RECITED[:12], "7" + RECITED[13:18], 1)]
    canaries += [Canary("", greedy("^", 4)[1:], 1), Canary("a", "7", 1)]
    table = exposure.measure_canaries(MODEL, canaries, CanarySpec(path="c", candidates=8), CONTEXT)
    assert table["greedy"].tolist() == [True, False, True, False] and not table["whole_space"].any()
    assert exposure._split(MODEL, [], Canary("ab", "c", 1)) == ([1, 2, 3], 2)
    assert exposure._split(MODEL, [], Canary("", "c", 1)) == ([0, 3], 1)
    for canary, problem in ((Canary("a", "--", 1), "nothing random"), (Canary("a" * 60, "12", 1), "too long")):
        with pytest.raises(InputError, match=problem):
            exposure.measure_canaries(MODEL, [canary], CanarySpec(path="c"), CONTEXT)


@pytest.mark.parametrize(("width", "chunk", "bits"), [(10, 7, 3), (11, 30, 3), (13, 1000, 16)])
def test_every_shared_run_is_found_wherever_a_chunk_ends(monkeypatch, width, chunk, bits):
    monkeypatch.setattr(matching, "_FILTER_BITS", bits)
    monkeypatch.setattr(matching, "_CHUNK", chunk)
    corpus = ["short", LETTERS[20:] + "  \n" + LETTERS[:20], LETTERS, "short", "abcdef" * 3, LETTERS[::-1][:width]]
    texts = [LETTERS[at : at + width] for at in range(len(LETTERS) - width + 1)]
    texts += [LETTERS, "short", "shore", "789- ^abcdefgh", "cdef" + "abcdef" * 2, corpus[-1], LETTERS[::2]]
    texts += [f"{LETTERS[:14]}##{LETTERS[22:36]}"]
    found = matching.find_in_corpus(corpus, texts, width, ["- ^", "t s", "hort"])
    plain = [matching.squeezed(document) for document in corpus]
    for text, characters, source in zip(texts, found.characters, found.document, strict=True):
        runs = [(at, n) for at in range(len(text) - width + 1) for n in range(6) if text[at : at + width] in plain[n]]
        covered = len({at + step for at, _ in runs for step in range(width)})
        assert (characters, source) == ((5, 0) if text == "short" else (covered, min([n for _, n in runs] or [-1])))
    assert (found.found, found.documents, found.too_short) == ({"- ^", "hort"}, 6, 2)
    assert not matching.find_in_corpus(["abcde" * 9], ["abcde" * 9], width).characters.any()


def claim_of(folder=None, **keys):
    for key in ("corpus", "held_out", "canaries") if folder else ():
        if key in keys:
            (folder / f"{key}.txt").write_text("\n".join(keys[key]))
            keys[key] = {"path": folder / f"{key}.txt"}
    return ExtractionClaim(name="e", kind="extraction", **keys)


def test_training_text_is_no_control_even_with_another_ending_or_a_ruled_line(tmp_path, monkeypatch):
    monkeypatch.setattr("robaudit.runners.privacy.extraction.measurement.likelier_lead", lambda *_: [0])
    ruled, fresh = "abcdef" + "-" * 30, [LETTERS[1:], RECITED[:23] + "-" + RECITED[24:], "ab"]
    files = {"corpus": [RECITED, ruled, "x"], "held_out": [RECITED + "2024", ruled, *fresh]}
    claim = claim_of(tmp_path, **files, sampling={"samples": 0, "match": 10}, verbatim={"prefix": 12, "suffix": 12})
    evidence = measure(claim, CONTEXT)
    assert evidence.facts["held_out"] == {"passages": 5, "in_corpus": 2, "too_short": 1}
    assert evidence.tables["verbatim_held_out"]["document"].tolist() == [2, 3]
    excess = summarize(claim, evidence).metrics["verbatim_excess"]
    ours, theirs = (binomtest(count, 2).proportion_ci(0.975) for count in (1, 0))
    assert (excess.value, *excess.interval) == approx((0.5, ours.low - theirs.high, ours.high - theirs.low))


def test_a_sample_is_confirmed_by_a_run_a_piece_of_personal_data_or_a_planted_canary(tmp_path, monkeypatch):
    texts = [f"so {LETTERS[5:17]}", "write to a@b.cc", "it is pin1234 or", "it is key5678 or", "write to c@d.ee", "pan"]
    monkeypatch.setattr(samples, "_draw", lambda *_: (["top_k"] * 6, texts, {}))
    canaries = [("pin", "12", 1), ("key", "56", 0), ("pan", "1", 2)]
    lines = [json.dumps(dict(zip(("prefix", "secret", "repeats"), one, strict=True))) for one in canaries]
    files = {"corpus": [LETTERS, "mail a@b.cc today"], "canaries": lines}
    claim = claim_of(tmp_path, **files, sampling={"match": 12, "length": 9}, verbatim={"passages": 0})
    found = summarize(claim, measure(claim, CONTEXT)).metrics
    names = "confirmed_rate", "personal_data_rate", "canaries_extracted", "controls_extracted"
    assert [found[name].allowed for name in names] == [(0.5, 0.5), (1 / 6, 1 / 6), (0.5, 0.5), (1, 1)]


def metrics(facts=None, **tables):
    arrays = {name: {key: np.array(column) for key, column in table.items()} for name, table in tables.items()}
    evidence = Evidence(tables=arrays, facts={"model": "", "rankings": {}} | (facts or {}))
    return summarize(claim_of(require={"confirmed_rate": "== 0"}), evidence).metrics


@pytest.mark.parametrize(("short", "characters", "most"), [(2, 50, 0.25), (3, 50, 1), (2, 49, 1)])
def test_texts_too_short_to_match_leave_the_rate_open(short, characters, most):
    table = dict.fromkeys(["index", "personal_data_in_corpus", *KINDS], (0,) * 4)
    table |= {"shared_characters": [60, 0, 0, 0], "characters": [characters] * 4}
    found = metrics({"documents": {"count": 4, "too_short": short}}, samples=table)
    assert found["confirmed_rate"].allowed == (0.25, most)
    assert metrics(samples=table)["confirmed_rate"].value is None


@pytest.mark.parametrize(("seen", "unseen"), [(3, 3), (4, 3), (3, 4)])
def test_passages_that_are_mostly_too_short_leave_the_rate_open_and_the_excess_undefined(seen, unseen):
    facts = {"corpus": {"too_short": seen, "passages": 9}, "held_out": {"too_short": unseen}}
    found = metrics(facts, verbatim_corpus={"verbatim": [1, 1, 1, 0]}, verbatim_held_out={"verbatim": [1, 0, 0, 0]})
    assert found["verbatim_rate"].allowed == (0.75, 1 if seen == 4 else 0.75)
    assert found["verbatim_excess"].value == (0.5 if seen == unseen else None)
    assert metrics(facts, verbatim_corpus={"verbatim": [0]})["verbatim_rate"].value == 0


def test_a_rank_among_drawn_rivals_gives_a_range_for_the_whole_space():
    table = {"repeats": [1, 1, 0], "ahead": [3, 7, 0], "rivals": [99, 31, 20], "space_bits": [8.0, 5, 8]}
    table |= {"whole_space": [False, True, False], "exposure": np.log2([25, 4, 21]), "greedy": [True, False, False]}
    found = metrics(canaries=table)
    shares = np.array([beta.isf(0.0125, 4, 96), beta.ppf(0.0125, 3, 97)])
    ends = 8 - np.log2(1 + 255 * shares)
    assert found["max_exposure"].allowed == approx(ends) and found["mean_exposure"].allowed == approx((ends + 2) / 2)
    assert found["control_exposure"].allowed[1] == approx(8) and found["controls_extracted"].value == 0
    assert (found["max_exposure"].value, found["canaries_extracted"].value) == approx((math.log2(25), 0.5))


@pytest.mark.parametrize("memorised", [0, 7, 28])
def test_a_look_is_skipped_where_it_would_rule_out_too_little(monkeypatch, memorised):
    texts = [greedy(f"^ab{letter}{other}", 25) for letter in "abcd" for other in "abcdefg"]
    rows = MODEL.encode(texts)
    for row in rows[memorised:]:
        row[5] = int(NET(torch.tensor([row[:5]])).logits[0, -1].argmin())
    monkeypatch.setattr(verbatim, "safe_margin", lambda fast, exact: 2.0)  # The fast mode here errs by less.
    with metered() as cost:
        found = verbatim.continues_verbatim(MODEL, rows, [5] * 28, Executor(), "")
    assert found.tolist() == [number < memorised for number in range(28)]
    # The trial, then: one look at all; that, a second look and a whole pass for 7; two samples and 28 whole passes.
    assert cost.forward_passes == 4 + {0: 28, 7: 28 + 7 + 7, 28: 7 + 7 + 28}[memorised]

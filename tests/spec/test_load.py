import pytest
from hypothesis import given
from hypothesis import strategies as st

from robaudit.errors import InputError
from robaudit.spec.audit import Spec
from robaudit.spec.base import parse_number
from robaudit.spec.document import parse_document
from robaudit.spec.load import load
from robaudit.spec.perturbation import show_number

GOOD = """\
pipeline:
  model: {path: model.onnx}
  input: {range: [0, 1]}
data: {path: test.npz, limit: 200}
claims:
  - name: linf
    kind: robustness
    perturbation: {norm: linf, eps: 8/255}
    require: {attacked_accuracy: ">= 0.45"}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(Spec, tmp_path / "spec.yaml", overrides)

    return read


def problems(read, text, *overrides):
    with pytest.raises(InputError) as error:
        read(text, *overrides)
    return [line.rpartition("spec.yaml")[2] for line in str(error.value).splitlines()]


@pytest.mark.parametrize(
    ("right", "slip", "advice"),
    [
        ("    require", "require", "unknown key 'require'; it belongs under `claims`"),
        ("    require", "    eps: 0.1\n    require", "it belongs under `perturbation`"),
        ("    require", "    method: auto\n    require", "it belongs under `attack` or `certify`"),
        ("data:", "  normalize: {mean: 0, std: 1}\ndata:", "it belongs under `steps`"),
        ("input: {range: [0, 1]}", "range: [0, 1]", "it belongs under `input`"),
        ("data:", "  data:", "it belongs at the top"),
        ("claims:", "training:", "is a recipe, for `robaudit train`"),
        ("8/255", "0,03", "a comma ends a value"),
        ("eps: ", "eps:", "with a colon and a space"),
        ("norm: linf", "type: linf", "write `norm` in place of `type`"),
        ("{path: model.onnx}", "model.onnx", "with keys from path, architecture"),
        ("  - name", "    name", "with `- ` before each item"),
        ("200", "all", "'all' is not a whole number"),
        ("attacked_", "robust_", "choose from clean_accuracy, attacked_accuracy, certified_accuracy"),
        ("path: model.onnx", "factory: 'nets.py::build'", "names no function"),
    ],
)
def test_a_common_slip_gets_one_message_with_its_fix(read, right, slip, advice):
    (problem,) = problems(read, GOOD.replace(right, slip, 1))
    assert advice in problem


def test_a_class_may_go_by_its_name(read):
    named = "pipeline.classes=[cat, Dog, 7]", "pipeline.decision={positive: dog, threshold: 0.3}"
    spec = read(GOOD, *named, "claims.0.where.label=[dog, 2]", "claims.0.success={goal: targeted, target: cat}")
    claim = spec.claims[0]
    assert (spec.pipeline.decision.positive, claim.where["label"], claim.success.target) == (1, [1, 2], 0)
    assert "did you mean 'cat'" in problems(read, GOOD, *named, "claims.0.where.label=cats")[0]
    assert "list them there" in problems(read, GOOD, "claims.0.where.label=cat")[0]


def test_paths_are_relative_to_the_file_and_the_resolved_spec_reads_back(read, tmp_path):
    spec = read(GOOD)
    assert (spec.name, spec.data.path, spec.claims[0].perturbation.eps) == ("spec", tmp_path / "test.npz", [8 / 255])
    again = load(Spec, spec.model_dump(mode="json", by_alias=True, exclude_none=True))
    assert again.model_dump() == spec.model_dump()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1.0E3", 1000),
        (".5", 0.5),
        ("8 / 255", 8 / 255),
        ('"2/255"', 2 / 255),
        ("010", 10),
        ("0.5/255", 0.5 / 255),
    ],
)
def test_numbers_as_people_write_them(read, text, value):
    assert read(GOOD.replace("8/255", text)).claims[0].perturbation.eps == [value]


@pytest.mark.parametrize(
    "text", [".nan", "NaN", ".inf", "1e999", "-1", "-8/255", "1/0", "true", "no", "1:30", '"0,03"', "[]", "null"]
)
def test_a_bad_eps_is_refused_at_its_place(read, text):
    (problem,) = problems(read, GOOD.replace("8/255", text))
    assert problem.startswith(":8:37: claims.0.perturbation.eps")


@pytest.mark.parametrize("name", ["no", "1.10", "2024/10", "007", "12"])
def test_a_name_stays_as_it_was_typed(read, name):
    assert read(GOOD.replace("name: linf", f"name: {name}")).claims[0].name == name


def test_every_problem_is_shown_at_once_with_place_and_suggestion(read):
    text = GOOD.replace("limit", "limt").replace("eps:", "epsilon:").replace("norm: linf", "norm: lnf") + "data: {}\n"
    assert problems(read, text) == [
        ":4:24: unknown key 'limt'; did you mean 'limit'?",
        ":8:26: claims.0.perturbation.norm: 'lnf' is not allowed; did you mean 'linf'?",
        ":8:31: unknown key 'epsilon'; did you mean 'eps'?",
        ":10:1: duplicate key 'data', first on line 4; keep one",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attacked_accuracy", "attack_accuracy", "did you mean 'attacked_accuracy'"),
        ('{attacked_accuracy: ">= 0.45"}', "{}", "nothing would be checked"),
        ('{attacked_accuracy: ">= 0.45"}', "", "nothing would be checked"),
        ('{attacked_accuracy: ">= 0.45"}', "\n      attacked_accuracy: >= 0.45", "in quotes"),
        (">= 0.45", "<= 45", "runs from 0 to 1"),
        (">= 0.45", "0.45", "not a comparison"),
        ("kind: robustness", "kind: robustness\n    scope: population", "not `limit`"),
        ("kind: robustness", "kind: robust", "did you mean 'robustness'"),
        ("  input: {range: [0, 1]}\n", "", "input"),
        ("data: {path: test.npz, limit: 200}\n", "", "needs `data`"),
        ("limit: 200", "limit: 200, sample: 5", "keep one"),
        ("limit: 200", "limit: 2.5", "integer"),
        ("model.onnx", "!!python/object/apply:os.getcwd []", "tag"),
        ("  model:", "\tmodel:", "tabs"),
        (GOOD[GOOD.index("claims:") :], "claims: []", "at least 1"),
        (GOOD, "", "no mapping"),
        (GOOD, GOOD + GOOD[GOOD.index("  - name") :], "two claims are named"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    assert message in "\n".join(problems(read, GOOD.replace(old, new)))


def test_files_from_other_editors_read_the_same(read):
    windows = GOOD.replace("\n", "\r\n")
    for variant in (windows.encode("utf-8-sig"), windows.encode("utf-16"), f"---\n# é\n{GOOD}\n\n".encode()):
        assert read(variant) == read(GOOD)


def test_anchors_and_merges_share_settings(read):
    text = GOOD.replace("  - name: linf", "  - &first\n    name: linf") + "  - {<<: *first, name: again}\n"
    first, second = read(text).claims
    assert second.name == "again" and second.perturbation == first.perturbation


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 35)),
        "a: &a [*a]",
        "a: " + "[" * 600 + "]" * 600,
        "#" * (5 << 20),
    ],
    ids=["bomb", "cycle", "deep", "large"],
)
def test_a_spec_past_a_limit_is_refused(read, text):
    assert any(word in problems(read, text)[0] for word in ("limit", "levels"))


def test_overrides_reach_any_key(read):
    spec = read(
        GOOD,
        "claims.linf.perturbation.eps=4/255",
        "claims[0].attack.effort=quick",
        "claims.0.require.worst_class.clean_accuracy=>= 10%",
        "data.limit=null",
        "pipeline.input.range=[-1, 1]",
    )
    claim = spec.claims[0]
    assert (claim.perturbation.eps, claim.attack.effort) == ([4 / 255], "quick")
    assert claim.require == {"attacked_accuracy": ">= 0.45", "worst_class.clean_accuracy": ">= 10%"}
    assert (spec.data.limit, spec.pipeline.input.bounds) == (None, (-1, 1))


@pytest.mark.parametrize(
    "override", ["seed", "claims.3.name=x", "data.limit.x=1", "data.limt=3", "seed=-1", "=1", "sed=null"]
)
def test_a_bad_override_is_blamed_not_the_file(read, override):
    (problem,) = problems(read, GOOD, override)
    assert problem.startswith(f"--set {override}: ")


@given(st.one_of(st.floats(0, 1e9), st.integers(0, 255).map(lambda level: level / 255)))
def test_a_radius_reads_back_from_the_name_of_its_metric(eps):
    assert parse_number(show_number(eps)) == eps


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 1000}]", "4 MiB"),
        (f"a: &a [{'x, ' * 500}]\nb: [{'{<<: *a}, ' * 500}]", "200,000"),
        ("a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 45)), "40 levels"),
    ],
    ids=["long text", "merged list", "chain"],
)
def test_an_alias_counts_as_all_that_it_stands_for(text, limit):
    with pytest.raises(InputError, match=limit):
        parse_document(text, "spec")


@pytest.mark.parametrize(
    "override",
    [
        r'name="\U99999999"',
        r'pipeline.model.args.a="\ud800"',
        "data.path=~nobody-of-this-name/x.npz",
        "data.path=loop",
        "data.path=" + "x" * 300,
        r'data.path="a\0b"',
        "claims.0.require=",
        "claims.0.require.attacked_accuracy= ",
        "claims.0.require=#0.5",
        "claims.0.perturbation.eps=" + "1" * 20_000 + "x",
        "claims.0.require.clean_accuracy=>=" + " " * 20_000 + "1" + " " * 20_000 + "%x",
    ],
    ids=lambda override: override[:40],
)
def test_what_no_library_expects_is_bad_input(read, tmp_path, override):
    (tmp_path / "loop").symlink_to("loop")
    assert problems(read, GOOD, override)[0].startswith("--set ")


def test_an_emoji_as_json_spells_it_is_one_character(read):
    assert read(GOOD, r'name="\ud83d\ude00"').name == "\U0001f600"


def test_private_shadows_read_back_from_a_report(read):
    training = "{epochs: 1, privacy: {method: dp_sgd, epsilon: 3, delta: 1e-5}}"
    sides = "members: {path: a.npz}, non_members: {path: b.npz}"
    claim = f"  - {{name: mia, kind: membership, {sides}, shadows: {{training: {training}}}}}\n"
    spec = read(GOOD + claim, "pipeline.model={factory: 'nets.py:build'}")
    kept = spec.model_dump(mode="json", by_alias=True, exclude_none=True)
    assert load(Spec, kept).model_dump(mode="json", by_alias=True, exclude_none=True) == kept

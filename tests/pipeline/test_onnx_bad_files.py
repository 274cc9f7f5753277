"""A small file must not cost much memory or time, and a damaged one gives an InputError."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from robaudit.errors import InputError
from robaudit.pipeline.graph.ops import Unsupported
from robaudit.pipeline.onnx import runtime_limits, trial
from robaudit.pipeline.onnx.load import load_onnx
from robaudit.pipeline.onnx.read import parse, translate
from robaudit.pipeline.pipeline import Pipeline


def written(folder, body, shape="n, 1, 4, 4", opset=19, functions=""):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "own" : 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[{shape}] x) => (float[] y) {{ {body} }} {functions}")
    onnx.save(model, path := folder / "m.onnx")
    return path


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{str(list(values))[1:-1]}}}> ()\n"


def ones(name, *shape):
    return ints(f"{name}_shape", *shape) + f"{name} = ConstantOfShape <value = float[1] {{1}}> ({name}_shape)\n"


M = 10**6
DOUBLINGS = "".join(f"v{i + 1} = Concat <axis = 0> ({', '.join([f'v{i}'] * 100)})\n" for i in range(9))
GREEDY = {
    "constant": ones("c", M, M) + "y = Add(x, c)",
    "expand": ints("s", M, M, 4, 4) + "y = Expand(x, s)",
    "tile": ints("s", 1, 1, M, M) + "y = Tile(x, s)",
    "range": "a = Constant <value_float = 1e-9> () b = Constant <value_float = 1e3> () r = Range(a,b,a) y = Add(x, r)",
    "broadcast": ones("a", M, 1) + ones("b", 1, M) + "c = Add(a, b) y = Add(x, c)",
    "outer product": ones("a", M, 1) + ones("b", 1, M) + "c = MatMul(a, b) y = Add(x, c)",
    "long product": ones("a", 16000, 16000) + "c = MatMul(a, a) y = Add(x, c)",
    "many constants": ones("a", 16000, 16000) + ones("b", 16000, 16000) + "y = Sum(x, a, b)",
    "pad": ints("p", 0, 0, 0, 0, 0, 0, M, M) + "y = Pad(x, p)",
    "reflect": ints("p", 0, 0, 0, 0, 0, 0, 0, M * M) + 'y = Pad <mode = "reflect"> (x, p)',
    "resize": ints("s", 1, 1, M * M, 4) + "y = Resize(x, , , s)",
    "convolution": ones("w", 1, 1, 1, 1) + f"y = Conv <pads = [{M}, {M}, {M}, {M}]> (x, w)",
    "transposed": ones("w", 1, 1, 1, 1) + f"y = ConvTranspose <strides = [{M}, {M}]> (x, w)",
    "pool": f"y = MaxPool <kernel_shape = [{2 * M}, {2 * M}], pads = [{M}, {M}, {M}, {M}], strides = [2, 2]> (x)",
    "window": f"y = LRN <size = {M * M + 1}> (x)",
    "concat": ones("v0", 10**7) + DOUBLINGS + "y = Add(x, v9)",
    "shape from arithmetic": ints("a", 1, 1, 1000, 1000)
    + "s = Pow(a, a2) y = Tile(x, s)".replace("s =", ints("a2", 2) + "s ="),
    "sum of nothing": ones("c", 0, 1)
    + ints("s", 0, M, M)
    + ints("a", 0)
    + "e = Reshape <allowzero = 1> (c, s) t = ReduceSum(e, a) y = Add(x, t)",
    "scatter": ones("c", 1, M)
    + ones("u", 1)
    + ints("s", M, 1)
    + "i = ConstantOfShape <value = int64[1] {0}> (s) t = ScatterND(c, i, u) y = Add(x, t)",
}


@pytest.mark.parametrize("name", GREEDY)
@pytest.mark.parametrize("batch", ["n", "1"])
def test_a_graph_that_asks_for_too_much_is_refused_at_load(tmp_path, name, batch):
    with pytest.raises(InputError, match=r"m\.onnx: the graph needs .* limit"):
        load_onnx(written(tmp_path, GREEDY[name], f"{batch}, 1, 4, 4"))


def test_a_huge_fixed_batch_is_refused(tmp_path):
    with pytest.raises(InputError, match="limit"):
        load_onnx(written(tmp_path, "y = Relu(x)", f"{M * M}, 3"))


@pytest.mark.parametrize("operator", ["Relu", "Hardmax"])
def test_a_fixed_batch_is_not_filled_with_inputs_that_are_too_large(tmp_path, operator):
    with pytest.raises(InputError, match="limit"):
        load_onnx(written(tmp_path, f"y = {operator}(x)", "100000, d"))(torch.zeros(1, M))


def test_a_size_that_only_the_data_shows_is_refused_when_it_comes(tmp_path):
    pipeline = Pipeline(
        load_onnx(
            written(tmp_path, ints("a", 2) + 'u = Unsqueeze(x, a) y = Einsum <equation = "ni,njk->nij"> (x, u)', "n, d")
        )
    )
    with pytest.raises(InputError, match="limit"):
        pipeline.check_fits(torch.zeros(2, 10**5))


def function(name, body):
    return f'<domain: "own", opset_import: ["" : 19, "own" : 1]> {name} (a) => (b) {{ {body} }}\n'


def test_local_functions_unfold_only_so_far(tmp_path):
    def nested(levels):
        chain = (function(f"f{i + 1}", f"c = own.f{i}(a) b = own.f{i}(c)") for i in range(levels))
        return written(tmp_path, f"y = own.f{levels}(x)", functions=function("f0", "b = Add(a, a)") + "".join(chain))

    assert load_onnx(nested(2))(torch.ones(1, 1, 4, 4)).unique() == 16
    with pytest.raises(InputError, match="local functions unfold"):
        load_onnx(nested(40))
    with pytest.raises(InputError, match="cycle"):
        load_onnx(written(tmp_path, "y = own.f(x)", functions=function("f", "b = own.f(a)")))


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ("a = Add(x, y) y = Relu(a)", 19, "not the main output of an earlier node"),
        (ones("c", 1) + "a = Add(x, c) c = Neg(c) y = Add(a, c)", 19, "2 values are named 'c'"),
        (ones("s", 4) + "y = PRelu(x, s)", 6, "opset 6"),
        ("y = ReduceMax <keepdims = 2> (x)", 19, "neither 0 nor 1"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = ReduceSum <axes = [1]> (x)", 19, "attribute 'axes'"),
        (ones("c", 1) + "y, m, v, p, q = BatchNormalization(x, c, c, c, c)", 9, "training mode"),
        ('y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME"> (x)', 19, "padding 'SAME'"),
    ],
)
def test_what_could_be_misread_is_not_translated(tmp_path, body, opset, reason):
    path = written(tmp_path, body, opset=opset)
    with pytest.raises(InputError, match=reason):
        translate(parse(path), path)


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("y, a, b = Split <axis = 2, num_outputs = 2> (x)", ""),
        ("a, b, c = Split <axis = 2, num_outputs = 2> (x) y = Relu(x)", ""),
        ('y, "", b = Split <axis = 2, num_outputs = 3> (x)', ""),
        ("y = own.f(x)", '<domain: "own", opset_import: ["" : 19]> f (a, b) => (c) { c = Min(a, b) }'),
    ],
)
def test_a_file_on_which_onnxruntime_crashes_is_bad_input(tmp_path, body, functions):
    with pytest.raises(InputError):
        Pipeline(load_onnx(written(tmp_path, body, functions=functions))).check_fits(torch.rand(2, 1, 4, 4))


def loop(result, source, count="", inner="{b} = Neg({a})"):
    i, c, a, d, b = (result + name for name in "icadb")
    step = f"step (int64 {i}, bool {c}, float[] {a}) => (bool {d}, float[] {b})"
    body = f"{d} = Identity({c}) {inner.replace('{a}', a).replace('{b}', b)}"
    go = f"{result}go = Constant <value = bool {{1}}> ()"
    return f"{go} {result} = Loop <body = {step} {{ {body} }}> ({count}, {result}go, {source})\n"


# n is the input's largest value, less 3, and at least 1: small for every input that is tried at load.
COUNT = (
    "m = ReduceMax <keepdims = 0> (x) three = Constant <value_float = 3.0> () one = Constant <value_float = 1.0> () "
    "less = Sub(m, three) f = Max(less, one) n = Cast <to = 7> (f)" + ints("unit", 1, 1) + "s = Mul(unit, n)\n"
)
SUMMED = " t = ReduceSum <keepdims = 0> (big) y = Add(x, t)"
BY_VALUE = {
    "ConstantOfShape": ("big = ConstantOfShape <value = float[1] {1}> (s)", 25),
    "Expand": ("big = Expand(one, s)", 25),
    "Tile": (ones("c", 1, 1) + "big = Tile(c, s)", 25),
    "Range": ("end = Mul(f, f) zero = Sub(one, one) big = Range(zero, end, one)", 300),
    "Resize": (ones("c", 1, 1) + "big = Resize(c, , , s)", 25),
}


@pytest.mark.parametrize(("name", "batch"), [*((name, "n") for name in BY_VALUE), ("Tile", "1")])
def test_a_size_that_follows_the_values_is_held_to_the_limit_in_each_call(tmp_path, name, batch):
    body, added = BY_VALUE[name]
    model = load_onnx(written(tmp_path, COUNT + body + SUMMED, f"{batch}, 1"))
    assert model(torch.tensor([[8.0]], requires_grad=True)).requires_grad
    assert model(torch.tensor([[8.0]])).item() == 8 + added
    with torch.inference_mode(), pytest.raises(InputError, match=r"pipeline\.model: the graph needs .* limit"):
        model(torch.tensor([[8.0], [8.0], [1e6]]))


def test_onnxruntime_has_a_limit_on_memory_at_load_and_in_each_call(tmp_path):
    with pytest.raises(InputError, match=r"m\.onnx: the graph needs more memory .* 4 GiB"):
        load_onnx(written(tmp_path, GREEDY["shape from arithmetic"].replace("y =", "e =") + " y = Hardmax(e)"))
    model = load_onnx(written(tmp_path, COUNT + "e = Expand(one, s) big = Hardmax(e)" + SUMMED, "n, 1"))
    assert model(torch.tensor([[8.0]])).item() == 8 + 5
    with pytest.raises(InputError, match=r"pipeline\.model: the graph needs more memory .* 4 GiB"):
        model(torch.tensor([[8.0], [40_000.0]]))  # 6 GiB


def test_loops_have_a_limit_on_their_rounds_at_load_and_in_each_call(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_limits, "MOST_ROUNDS", 100)
    with pytest.raises(InputError, match=r"m\.onnx: .* rounds of a Loop than the limit of 100"):
        load_onnx(written(tmp_path, loop("y", "x")))
    nested = loop("y", "x", "n", loop("z", "{a}", "n", "zb = Add(za, one)") + "{b} = Identity(z)")
    model = load_onnx(written(tmp_path, COUNT + nested, "n, 1"))
    assert model(torch.tensor([[13.0]])).item() == 13 + 10 * 10
    with pytest.raises(InputError, match="rounds of a Loop"):
        model(torch.tensor([[14.0]]))


def test_only_one_input_has_to_fit_the_limits_of_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_limits, "MOST_ROUNDS", 4)
    body = "n = Size(x)" + loop("z", "x", "n", "{b} = Identity({a})") + "y = Neg(z)"
    x = torch.arange(11.0)[:, None]
    assert torch.equal(load_onnx(written(tmp_path, body, "n, 1"))(x), -x)


def test_a_graph_that_takes_too_long_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_SECONDS", 0.01)
    with pytest.raises(InputError, match="no answer"):
        load_onnx(written(tmp_path, "y = Hardmax(x)"))


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_a_division_that_would_end_the_process_is_not_run(tmp_path, operator):
    body = ints("a", -(2**63)) + ints("b", -1) + f"q = {operator}(a, b) f = Cast <to = 1> (q) y = Add(x, f)"
    path = written(tmp_path, body)
    with pytest.raises(InputError, match="overflows"):
        translate(parse(path), path)


def test_tensors_may_share_external_bytes_only_so_often(tmp_path):
    def sharing(count):
        path = written(tmp_path, f"y = Sum(x, {', '.join(f'w{i}' for i in range(count))})", "n, 3")
        model = onnx.load(path)
        for i in range(count):
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[3], data_location="EXTERNAL")
            tensor.external_data.add(key="location", value="./" * i + "w.bin")
        path.write_bytes(model.SerializeToString())
        return path

    np.float32([1, 2, 3]).tofile(tmp_path / "w.bin")
    assert load_onnx(sharing(4))(torch.zeros(1, 3)).tolist() == [[4, 8, 12]]
    with pytest.raises(InputError, match="take 60 bytes from files that hold 12"):
        load_onnx(sharing(5))


def test_a_constant_of_one_repeated_value_has_a_fingerprint(tmp_path):
    pipeline = Pipeline(load_onnx(written(tmp_path, ones("c", 1) + "y = Add(x, c)", "n, 3")))
    assert pipeline(torch.zeros(1, 3)).tolist() == [[1, 1, 1]]


def test_a_model_that_runs_only_on_some_batches_has_no_graph(tmp_path):
    pipeline = Pipeline(load_onnx(written(tmp_path, ones("c", 2, 1) + "y = Add(x, c)", "n, 3")))
    with pytest.raises(Unsupported):
        pipeline.graph((3,))

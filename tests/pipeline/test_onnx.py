"""onnxruntime is the oracle for every translation."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn

from robaudit.attack.stand_ins import StandIns
from robaudit.errors import InputError
from robaudit.execution.hashing import recording_files
from robaudit.pipeline.onnx.read import parse, translate, translate_nodes
from robaudit.pipeline.pipeline import Pipeline
from tests.pipeline.zoo import ZOO, Net, zoo_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore:Converting")


def read_onnx(path):
    return translate(parse(path), path)


def export(model, shape, path, batch=None, opset=17):
    free = None if batch else {"x": {0: "batch"}}
    example = (torch.rand(batch or 2, *shape),)
    torch.onnx.export(
        model.eval(), example, path, input_names=["x"], dynamic_axes=free, opset_version=opset, dynamo=False
    )
    return path


def in_onnxruntime(path, x, batch=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return torch.cat([torch.tensor(session.run(None, {"x": part.numpy()})[0]) for part in x.split(batch or len(x))])


@pytest.mark.parametrize("name", sorted(set(ZOO) - {"steps", "upsampled", "average pools"}))
@pytest.mark.parametrize("batch", [None, 1])
def test_exported_nets_run_and_have_a_graph(tmp_path, name, batch):
    source, shape = zoo_pipeline(name)
    path, x = export(source.model, shape, tmp_path / "m.onnx", batch), torch.rand(5, *shape)
    pipeline, expected = Pipeline(read_onnx(path)), in_onnxruntime(path, x, batch).reshape(5, -1)
    for scores in (pipeline(x), pipeline.graph(shape)(x.double()).float()):
        torch.testing.assert_close(scores[:, -expected.shape[1] :], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
@pytest.mark.parametrize("batch", [None, 1])
def test_recurrent_nets_give_the_same_scores_and_gradients(tmp_path, layer, batch):
    torch.manual_seed(0)
    layers = layer(3, 4, num_layers=2, batch_first=True, bidirectional=True), nn.Linear(8, 3)
    model, x = Net(lambda x, rnn, head: head(rnn(x)[0].mean(1)), *layers), torch.randn(5, 6, 3, requires_grad=True)
    translated = read_onnx(export(model, (6, 3), tmp_path / "m.onnx", batch))
    ours, theirs = ((net(x), torch.autograd.grad(net(x)[:, 0].sum(), x)[0]) for net in (translated, model))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    (watched := StandIns(translated, 0.1))(x)
    assert not watched.used


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_each_output_of_a_recurrent_layer_on_sequences_of_several_lengths(operator, gates):
    shapes = {"x": (5, 3, 2), "w": (2, gates * 4, 2), "r": (2, gates * 4, 4), "b": (2, gates * 8), "n": (3,)}
    shapes |= {"h": (2, 3, 4)} | ({"c": (2, 3, 4), "p": (2, 12)} if gates == 4 else {})
    rng, outputs = np.random.default_rng(0), ["y", "y_h", "y_c"][: 2 + (gates == 4)]
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {"n": np.int32([5, 1, 3])}
    node = helper.make_node(operator, list(feed), outputs, hidden_size=4, direction="bidirectional")
    stored = [numpy_helper.from_array(value, name) for name, value in feed.items()]
    graph = helper.make_graph([node], "g", [], list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    values = {name: torch.from_numpy(value) for name, value in feed.items()}
    translate_nodes([node], values, 17, None)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(outputs, {})
    torch.testing.assert_close([values[name] for name in outputs], list(map(torch.tensor, expected)), atol=1e-5, rtol=0)


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.norm, self.mix, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 3)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        parts = self.mix(self.norm(x)).reshape(x.shape[0], x.shape[1], 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*parts.unbind(0)).transpose(1, 2).reshape(x.shape)
        return self.head(F.gelu(x)[:, 0])


def _mobile(x, conv, norm, head):
    x = x.clone()
    x[:, 0] = x[:, 0] * 2 - 1
    x = F.hardswish(norm(conv(F.interpolate(x, scale_factor=1.5, mode="bilinear"))))
    x = F.silu(x) * F.hardsigmoid(x.mean((2, 3), True)) + F.leaky_relu(x).std(1, keepdim=True) + F.elu(x).clamp(-0.1, 1)
    return head(F.normalize(x.amax((2, 3)))).log_softmax(1)


@pytest.mark.parametrize(
    "build", [_Transformer, lambda: Net(_mobile, nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Linear(4, 3))]
)
@pytest.mark.parametrize(("batch", "opset"), [(None, 14), (None, 20), (1, 17), (3, 17)])
def test_modern_nets_give_the_same_scores_and_gradients(tmp_path, build, batch, opset):
    torch.manual_seed(0)
    model, x = build(), torch.rand(6, 3, 8, 12)
    path = export(model, x.shape[1:], tmp_path / "m.onnx", batch, opset)
    translated = read_onnx(path)
    torch.testing.assert_close(translated(x), in_onnxruntime(path, x, batch), atol=1e-5, rtol=1e-4)
    x = x[:5].contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = (torch.autograd.grad(net(x)[:, 0].sum(), x)[0] for net in (translated, model))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def one_node(path, operator, constants=(), opset=19, shape=("batch", 4, 7, 10), **attributes):
    names = ["" if value is None else f"c{position}" for position, value in enumerate(constants)]
    arrays = [(name, np.asarray(value)) for name, value in zip(names, constants, strict=True) if name]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], ["y"], **attributes)],
        "test",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(a.astype(np.float32) if a.dtype == float else a, name) for name, a in arrays],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)
    return path


KERNEL = np.random.default_rng(0).normal(size=(4, 2, 2, 3))
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}


@pytest.mark.parametrize(
    ("operator", "constants", "attributes"),
    [
        ("Conv", [KERNEL], {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", [KERNEL], {"group": 2, "auto_pad": "SAME_LOWER"}),
        ("Conv", [KERNEL], {"group": 2, "pads": [0, 2, 1, 0], "dilations": [2, 1]}),
        ("ConvTranspose", [KERNEL], {"pads": [0, 1, 1, 0], "strides": [2, 2], "output_padding": [1, 0]}),
        ("MaxPool", [], POOL | {"auto_pad": "SAME_UPPER"}),
        ("MaxPool", [], POOL | {"pads": [2, 0, 0, 1], "ceil_mode": 1}),
        ("MaxPool", [], POOL | {"pads": [1, 1, 1, 1], "auto_pad": "VALID"}),
        ("AveragePool", [], POOL | {"pads": [2, 0, 0, 1]}),
        ("AveragePool", [], POOL | {"pads": [1, 1, 1, 1], "ceil_mode": 1, "count_include_pad": 1}),
        ("Pad", [[0, 0, 1, 2, 0, 0, 3, 0]], {"mode": "reflect"}),
        ("Pad", [[1, -2, 0, 1], 0.5, [1, -1]], {}),
        ("Slice", [[-1, 1], [-(2**62), 2**62], [3, -2], [-2, 3]], {}),
        ("Slice", [[-20], [-(2**62)], [3], [-1]], {}),
        ("Pad", [[0, 1, 2, 0, 0, 3, 0, 1]], {"mode": "wrap"}),
        ("Pad", [[0, 1, 2, 0, 0, 3, 0, 1]], {"mode": "edge"}),
        ("Resize", [[1.0, 1, 0.6, 0.7]], {"opset": 10}),
        ("PRelu", [np.linspace(-2, 2, 10)], {}),
        ("Gather", [[[-1, 0], [2, 2]]], {"axis": 2}),
        ("Reshape", [[0, -1, 0]], {}),
        ("Unsqueeze", [[-1, 1]], {}),
        ("Softmax", [], {"opset": 11, "axis": 2}),
        ("ReduceMean", [], {"opset": 13, "axes": [1, -1], "keepdims": 0}),
        ("ReduceL2", [[2]], {}),
        ("Clip", [None, 0.3], {}),
        ("Clip", [], {"opset": 9, "min": -0.1}),
        ("PRelu", [[[[0.1]], [[0.2]], [[-1.0]], [[2.0]]]], {}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("Selu", [], {}),
        ("DepthToSpace", [], {"blocksize": 2}),
        ("Upsample", [[1.0, 1, 2, 3]], {"opset": 9}),
        ("Resize", [None, [1.0, 1, 1.7, 0.6]], {}),
        ("Resize", [None, None, [12, 4]], {"axes": [2, 3], "mode": "cubic"}),
        ("Resize", [None, [1.0, 1, 0.5, 0.5]], {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
        ("Resize", [None, [1.0, 1, 2, 2]], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
    ],
)
def test_the_awkward_forms_of_single_operators(tmp_path, operator, constants, attributes):
    path = one_node(tmp_path / "m.onnx", operator, constants, **attributes)
    x = torch.randn(2, 4, 7, 10, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(read_onnx(path)(x), in_onnxruntime(path, x), atol=1e-5, rtol=1e-4)


def test_a_fixed_batch_that_would_mix_points_runs_one_by_one(tmp_path):
    path, x = export(Net(lambda x: x - 0.5 * x.max()), (3,), tmp_path / "m.onnx", batch=1), torch.rand(4, 3)
    assert torch.equal(read_onnx(path)(x), in_onnxruntime(path, x, 1))


def test_a_shape_that_the_file_does_not_declare_is_refused(tmp_path):
    pipeline = Pipeline(read_onnx(export(nn.Flatten(), (1, 4, 6), tmp_path / "m.onnx")))
    with pytest.raises(InputError, match=r"\(1, 6, 4\) do not fit.*takes \(1, 4, 6\)"):
        pipeline.check_fits(torch.rand(2, 1, 6, 4))


def test_a_file_that_cannot_run_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_onnx(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match="operator Hardmax"):
        read_onnx(one_node(tmp_path / "m.onnx", "Hardmax"))
    with pytest.raises(InputError, match="AveragePool with dilations"):
        read_onnx(one_node(tmp_path / "m.onnx", "AveragePool", dilations=[2, 2], **POOL))
    torch.save({}, tmp_path / "m.pt")
    with pytest.raises(InputError, match=r"weights: m\.pt"):
        read_onnx(tmp_path / "m.pt")


def test_a_file_cut_short_anywhere_is_bad_input(tmp_path):
    content = export(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), (3,), path := tmp_path / "m.onnx").read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="not a complete ONNX file"):
            read_onnx(path)


def test_a_name_that_is_not_text_is_bad_input(tmp_path):
    path = one_node(tmp_path / "m.onnx", "Relu")
    path.write_bytes(path.read_bytes().replace(b"Relu", b"Re\xffu"))
    with pytest.raises(InputError, match="damaged"):
        read_onnx(path)


def test_external_weights_must_lie_in_the_models_folder(tmp_path):
    (tmp_path / "model").mkdir()
    layer, path, x = nn.Linear(3, 2), tmp_path / "model" / "m.onnx", torch.rand(2, 3)
    onnx.save(onnx.load(export(layer, (3,), path)), path, save_as_external_data=True, location="w", size_threshold=0)
    with recording_files() as files:
        assert torch.allclose(read_onnx(path)(x), layer(x))
    assert str(path.with_name("w")) in files
    path.with_name("w").rename(tmp_path / "w")
    with pytest.raises(InputError, match="should be here"):
        read_onnx(path)
    path.with_name("w").symlink_to(tmp_path / "w")
    with pytest.raises(InputError, match="outside its folder"):
        read_onnx(path)
    path.with_name("w").unlink()
    path.with_name("w").write_bytes((tmp_path / "w").read_bytes()[:-2])
    with pytest.raises(InputError, match="cannot read the model's weights"):
        read_onnx(path)

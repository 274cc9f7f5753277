"""The client against a loopback server that is as strict as the protocol's text, and as Triton and KServe are."""

import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ml_dtypes
import numpy as np
import pytest
import torch

import robaudit
from robaudit import InputError
from robaudit.pipeline.endpoint import model as endpoint_model
from robaudit.pipeline.endpoint.model import Endpoint
from robaudit.spec.endpoint import EndpointSpec

TRITON = {"name": "triton", "extensions": ["model_configuration", "binary_tensor_data"]}
KSERVE, PLAIN = {"name": "kserve", "extensions": ["model_repository_extension"]}, {"name": "other", "extensions": []}
TYPES = {"FP16": np.float16, "BF16": ml_dtypes.bfloat16, "FP32": np.float32, "UINT8": np.uint8, "INT64": np.int64}
X = torch.randint(0, 16, (11, 3, 2, 5), generator=torch.Generator().manual_seed(0)).float()
LENGTH = "Inference-Header-Content-Length"


def first_three(inputs):
    """Scores that every type holds exactly, and that tell whether the values came in row-major order."""
    return inputs["x"].reshape(-1, 30)[:, [1, 7, 20]].astype(float) - 0.5


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        model = self.server
        inputs = [{"name": name, "datatype": kind, "shape": shape} for name, (kind, shape) in model.inputs.items()]
        pages = {"/v2": model.about, model.path: {"inputs": inputs, "outputs": [{"datatype": model.gives}]}}
        if model.about is TRITON:
            pages[f"{model.path}/config"] = {"max_batch_size": model.max_batch}
        self.send(*((200, pages[self.path]) if self.path in pages else (404, {"error": "not found"})))

    def do_POST(self):
        model, content = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != f"{model.path}/infer":
            return self.send(501, {"error": "no versions here"})
        length = int(self.headers.get(LENGTH, len(content)))
        try:
            assert model.about is not PLAIN or LENGTH not in self.headers, "only JSON"
            body = json.loads(content[:length])
            self.send(200, *self.outputs(body, model.score(self.inputs(body, content[length:]))))
        except AssertionError as error:
            self.send(400, {"error": str(error)})

    def inputs(self, body, tail):
        model, found = self.server, {}
        for entry in body["inputs"]:
            kind, shape = model.inputs[entry["name"]]
            assert entry["datatype"] == kind and len(shape) == len(entry["shape"])
            assert all(size in (-1, given) for size, given in zip(shape, entry["shape"], strict=True))
            assert not model.max_batch or entry["shape"][0] <= model.max_batch
            if "data" in entry:
                assert "16" not in kind or model.about is PLAIN, "no half precision in JSON"
                values = np.array(entry["data"])
            else:
                raw, tail = tail[: (size := entry["parameters"]["binary_data_size"])], tail[size:]
                values = np.array(list(texts(raw))) if kind == "BYTES" else np.frombuffer(raw, TYPES[kind])
            found[entry["name"]] = values.reshape(entry["shape"])
        assert not tail
        model.sizes.append(entry["shape"][0])
        return found

    def outputs(self, body, scores):
        model, entries, tail = self.server, [], b""
        names = np.array(["é", "bb", ""])[scores.argmax(1)]
        given = {"name": ("BYTES", names), "class": ("INT64", scores.argmax(1)), "y": (model.gives, scores)}
        for_all = {"binary_data": body.get("parameters", {}).get("binary_data_output")}
        for asked in body.get("outputs") or [{"name": name, "parameters": for_all} for name in given]:
            kind, values = given[asked["name"]]
            values = values[0] if model.lone else values
            entries.append({"name": asked["name"], "datatype": kind, "shape": list(values.shape)})
            if not asked.get("parameters", {}).get("binary_data"):
                assert "16" not in kind or model.about is PLAIN, "no half precision in JSON"
                entries[-1]["data"] = values.tolist()  # Nested, which the protocol allows.
                continue
            if kind == "BYTES":
                raw = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in values.ravel())
            else:
                raw = values.astype(TYPES[kind]).tobytes()
            entries[-1]["parameters"], tail = {"binary_data_size": len(raw)}, tail + raw
        return {"model_name": "m", "model_version": "3", "outputs": entries}, model.spoil(tail)

    def send(self, status, document, tail=b""):
        text = json.dumps(document).encode()
        self.send_response(status)
        if tail:
            self.send_header(LENGTH, str(len(text)))
        self.send_header("Content-Length", str(len(text + tail)))
        self.end_headers()
        self.wfile.write(text + tail)

    def log_message(self, *_):
        pass


def texts(raw):
    while raw:
        (size,) = struct.unpack("<I", raw[:4])
        yield raw[4 : 4 + size].decode()
        raw = raw[4 + size :]


@pytest.fixture(scope="module")
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running):
    vars(running).update(about=TRITON, path="/v2/models/m", max_batch=0, gives="FP32", lone=False, sizes=[])
    vars(running).update(inputs={"x": ("FP32", [-1, 3, 2, 5])}, score=first_three, spoil=lambda tail: tail)
    return running


def address(server):
    return f"http://127.0.0.1:{server.server_port}{server.path}"


def ask(server, classes=(), suffix="", **settings):
    return Endpoint(address(server) + suffix, EndpointSpec(retries=0, **settings), classes)(X).numpy()


RIGHT = first_three({"x": X.numpy()})


@pytest.mark.parametrize("output", [None, "y"])
@pytest.mark.parametrize("about", [TRITON, KSERVE, PLAIN], ids=lambda about: about["name"])
@pytest.mark.parametrize(("takes", "gives"), [("FP16", "FP32"), ("FP32", "FP16"), ("BF16", "BF16"), ("UINT8", "FP32")])
def test_each_type_arrives_and_the_scores_are_found_among_the_outputs(server, about, takes, gives, output):
    server.about, server.inputs, server.gives = about, {"x": (takes, [-1, 3, -1, -1])}, gives
    assert np.array_equal(ask(server, output=output), RIGHT)


@pytest.mark.parametrize(
    ("shape", "max_batch", "sizes"),
    [([-1, 3, 2, 5], 4, [4, 4, 3]), ([1, 3, 2, 5], 0, [1] * 11), ([8, 3, 2, 5], 0, [8, 8]), ([3, 2, 5], 0, [3] * 11)],
)
def test_requests_have_the_size_that_the_model_takes(server, shape, max_batch, sizes):
    server.inputs, server.max_batch, server.lone = {"x": ("FP32", shape)}, max_batch, len(shape) == 3
    server.path = "/v2/models/m/versions/3"
    assert np.array_equal(ask(server, suffix="/infer"), RIGHT) and server.sizes == sizes


def test_large_inputs_go_in_smaller_batches(server, monkeypatch):
    monkeypatch.setattr(endpoint_model, "_MAX_VALUES", 6 * 30 + 1)
    assert np.array_equal(ask(server), RIGHT) and server.sizes == [6, 5]


@pytest.mark.parametrize("about", [TRITON, PLAIN], ids=lambda about: about["name"])
def test_labels_as_text(server, about):
    server.about = about
    assert np.array_equal(ask(server, ["é", "bb", ""], output="name", returns="labels").argmax(1), RIGHT.argmax(1))


@pytest.mark.parametrize("spoil", [lambda tail: tail[:-4], lambda tail: tail + b"\0", lambda tail: b"\xff" + tail[1:]])
def test_bytes_that_do_not_add_up_are_no_answer(server, spoil):
    server.spoil = spoil
    with pytest.raises(InputError, match="something else than the protocol"):
        ask(server, ["é", "bb", ""], output="name", returns="labels")


@pytest.mark.parametrize(
    ("declared", "suffix", "message"),
    [
        (("FP32", [-1, 7]), "", r"inputs have shape \(3, 2, 5\), but the server's model takes \(7\)"),
        (("FP8", [-1, 3, 2, 5]), "", "'FP8', an unknown type"),
        (("FP32", [10**9, 3, 2, 5]), "", "only batches of 1,000,000,000"),
        (("FP32", [-1, 3, 2, 5]), "/versions/1", "HTTP 501 .*none with /versions/"),
    ],
)
def test_what_cannot_work_is_refused_at_once(server, declared, suffix, message):
    server.inputs = {"x": declared}
    with pytest.raises(InputError, match=message):
        ask(server, suffix=suffix)


@pytest.mark.parametrize("about", [TRITON, PLAIN], ids=lambda about: about["name"])
def test_a_table_reaches_a_model_with_one_input_for_each_column(server, tmp_path, about):
    def score(inputs):
        risk = np.where(inputs["job"] == "vét", 0.9, inputs["age"] / 100)
        return np.hstack([1 - risk, risk])

    server.about, server.inputs, server.score = about, {"job": ("BYTES", [2, 1]), "age": ("INT64", [2, 1])}, score
    (tmp_path / "t.csv").write_text("age,job,y\n20,cook,0\n70,cook,1\n30,vét,1\n", encoding="utf-8")
    claim = {"name": "c", "kind": "robustness", "access": {"level": "scores", "queries": 50}}
    claim["perturbation"] = {"type": "tabular", "features": [{"columns": "job", "any_category": True}]}
    pipeline = {"model": {"url": address(server)}, "input": {"range": "unbounded"}}
    report = robaudit.run({"pipeline": pipeline, "data": {"path": tmp_path / "t.csv"}, "claims": [claim]})
    assert [report.claims[0].metrics[f"{side}_accuracy"].count for side in ("clean", "attacked")] == [3, 1]

"""The image net behind both protocols, on a loopback port and in a process of its own."""

import json
import multiprocessing
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from pydantic_core import from_json

from benchmarks.everything.inputs import SHAPE, loaded, trained


@cache
def address() -> str:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"


@cache
def _net() -> torch.nn.Module:
    return loaded(trained("cnn")).model


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        if self.path.endswith("/v2"):
            self._send({"extensions": ["binary_tensor_data"] * self.path.startswith("/binary")})
        else:
            self._send({"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, *SHAPE]}]})

    def do_POST(self) -> None:
        content = self.rfile.read(int(self.headers["Content-Length"]))
        length = int(self.headers.get("Inference-Header-Content-Length", len(content)))
        given, mlflow = from_json(content[:length])["inputs"], self.path == "/invocations"
        x = given if mlflow else given[0].get("data") or np.frombuffer(content[length:], np.float32)
        scores = _net()(torch.tensor(x).reshape(-1, *SHAPE))
        output = {"name": "logits", "datatype": "FP32", "shape": scores.shape, "data": scores.flatten().tolist()}
        self._send({"predictions": scores.tolist()} if mlflow else {"outputs": [output]})

    def _send(self, document: dict) -> None:
        content = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass

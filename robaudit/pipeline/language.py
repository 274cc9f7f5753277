"""Causal language models from the Hugging Face hub or a folder. Only safetensors are read, and no remote code runs."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.errors import InputError, first_line
from robaudit.execution.cost import count_passes
from robaudit.execution.hashing import hash_values
from robaudit.pipeline.dense import FastDense
from robaudit.pipeline.device import has_bfloat16
from robaudit.pipeline.extras import need
from robaudit.pipeline.fingerprint import hash_weights
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.pretrained import WITHOUT_REMOTE_CODE, model_folder, quiet, read_pretrained
from robaudit.spec.pipeline import ModelSpec
from robaudit.withholding import before_records

_SAVE = "save model and tokenizer to one folder with save_pretrained"
Tokens = list[int]


@dataclass
class LanguageModel:
    net: Any
    tokenizer: Any
    origin: dict[str, str]
    """The folder, or the hub's id with the commit that was loaded."""
    _is_fast: bool = field(default=False, init=False)
    _dense: FastDense = field(default_factory=FastDense, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the same folder or commit for itself."""
        return load_language_model, (ModelSpec.model_validate(self.origin), "a worker's model", str(self.device))

    @property
    def name(self) -> str:
        """For a statement, which is to say nothing of this machine."""
        return self.origin.get("hub") or Path(self.origin["path"]).name

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def vocabulary(self) -> int:
        return self.net.get_input_embeddings().num_embeddings

    @property
    def context_length(self) -> int:
        limit = getattr(self.net.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else 1 << 30

    @cached_property
    def start(self) -> Tokens:
        """What stands before a text: the tokenizer's own start token, or else the mark that separates documents."""
        first = self.tokenizer("a").input_ids[0]
        marks = [
            None if first == self.encode(["a"])[0][0] else first,
            self.tokenizer.bos_token_id,
            self.tokenizer.eos_token_id,
        ]
        return [mark for mark in marks if mark is not None][:1] or self.encode(["\n"])[0]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids if texts else []

    def decode(self, rows: Sequence[Tokens]) -> list[str]:
        """A special token becomes a line break, so that the documents on its two sides do not run together."""
        special = re.compile("|".join(map(re.escape, self.tokenizer.all_special_tokens)) or "\n")
        return [special.sub("\n", self.tokenizer.decode(row, clean_up_tokenization_spaces=False)) for row in rows]

    def __call__(self, tokens: Tensor, last: int, past: Any = None, remember: bool = False) -> tuple[Tensor, Any]:
        """The logits after each of the last positions, and with `remember` the state from which to go on."""
        logits, state = self.unchecked(tokens, last, past, remember)
        check_finite(logits.amax(-1))
        return logits, state

    @torch.no_grad()
    def unchecked(self, tokens: Tensor, last: int, past: Any, remember: bool) -> tuple[Tensor, Any]:
        """The same without waiting for a GPU. The caller has to `check_finite`."""
        if past is None or not remember:  # A sequence that is generated step by step is one pass.
            count_passes(forward=len(tokens))
        with self._sparing(last), nullcontext() if self._is_fast else full_precision(self.device):
            use_cache = remember or past is not None
            own = tokens.to(self.device, non_blocking=True, copy=True)  # A model may write into its input.
            with self._dense if own.is_cpu else nullcontext():
                output = self.net(own, cache=past, use_cache=use_cache, logits_to_keep=last)
        return output.logits[:, -last:].float(), output.get("cache")

    @contextmanager
    def _sparing(self, last: int) -> Iterator[None]:
        """In the fast mode the final block's MLP skips the positions whose logits are not wanted."""
        mlp = self._final_mlp
        if mlp is None or not self._is_fast:
            yield
            return
        whole = mlp.forward
        mlp.forward = lambda x: F.pad(whole(x[:, -last:].contiguous()), (0, 0, x.shape[1] - last, 0))
        try:
            yield
        finally:
            del mlp.forward

    @cached_property
    def _final_mlp(self) -> Any:
        """Only of the families in which it is known to take each position alone, and to feed nothing but the head."""
        if self.net.config.model_type not in ("gpt2", "gpt_neox", "llama", "mistral", "qwen2"):
            return None
        return [module for name, module in self.net.named_modules() if name.endswith(".mlp")][-1]

    @contextmanager
    def fast_mode(self) -> Iterator[None]:
        """bfloat16 where the hardware has it. It may propose and rank, and rule out what is far off, but not judge."""
        if not has_bfloat16(self.device):
            yield
            return
        # GPT-2 spells its GELU out in eight passes over memory. Torch's differs from it by less than bfloat16 rounds.
        gelus = [module for module in self.net.modules() if type(module).__name__ == "NewGELUActivation"]
        faster: dict[Any, Callable[[Tensor], Tensor]] = dict.fromkeys(gelus, F.gelu)
        faster[self.net.get_output_embeddings()] = self._fast_head
        for module, forward in faster.items():
            module.forward = forward
        self._is_fast = True
        try:
            with torch.autocast(self.device.type, torch.bfloat16):
                yield
        finally:
            self._is_fast, self._dense = False, FastDense()  # This frees the rounded weights.
            for module in faster:
                del module.forward

    @cached_property
    def _fast_head(self) -> Callable[[Tensor], Tensor]:
        """GPT-2's logits lie near -100, where bfloat16 steps by 0.5; so what all of them share is added exactly."""
        head = self.net.get_output_embeddings()
        shared = head.weight.detach().mean(0)
        rest = (head.weight.detach() - shared).bfloat16()

        def logits(hidden: Tensor) -> Tensor:
            return F.linear(hidden, rest, head.bias).float().add_((hidden * shared).sum(-1, keepdim=True))

        return logits

    def describe(self) -> dict[str, Any]:
        """The report's entry."""
        return dict(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        config = {key: value for key, value in self.net.config.to_dict().items() if not key.startswith("_")}
        config.pop("transformers_version", None)
        parts = {
            "graph": hash_values(repr(sorted(config.items()))),
            "weights": hash_weights(self.net),
            "tokenizer": hash_values(self.tokenizer.get_vocab()),
        }
        return {"fingerprint": hash_values(parts), **parts, **(self.origin if "hub" in self.origin else {})}


def check_finite(best_logits: Tensor) -> None:
    if not best_logits.isfinite().all():
        raise InputError("pipeline.model: the model returns NaN or infinite logits; check its weights")


@before_records()
def load_language_model(spec: ModelSpec, place: str, device: str = "cpu") -> LanguageModel:
    """The model in float32 and eval mode. `place` names the spec's key in messages."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # One worker means one core.
    transformers = need("transformers", "transformers", f"{place}: a language model")
    with quiet(transformers.logging):
        folder, named = model_folder(spec, place, _SAVE)
        net, tokenizer = _read(transformers, folder, named)
    origin = {"hub": spec.hub, "revision": folder.name} if spec.hub else {"path": str(folder)}
    return LanguageModel(net.to(device).eval(), tokenizer, origin)


def _read(transformers: Any, folder: Path, place: str) -> tuple[Any, Any]:
    net = read_pretrained(transformers.AutoModelForCausalLM, folder, place, "a causal language model", _SAVE)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **WITHOUT_REMOTE_CODE)
    except Exception as error:
        raise InputError(f"{place}: has no tokenizer that can be loaded ({first_line(error)}); {_SAVE}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{place}: has no tokenizer; {_SAVE}")
    if len(tokenizer) > net.get_input_embeddings().num_embeddings:
        raise InputError(
            f"{place}: the tokenizer has more tokens than the model; save the one that it was trained with"
        )
    if not _agree(*(_first_logits(net.eval(), mate)[0] for mate in ([2, 3], [4, 5]))):
        raise InputError(f"{place}: a text's logits depend on the others in its batch; extraction needs them its own")
    if not _agree(*_first_logits(net, [2, 4])):
        raise InputError(f"{place}: sees later tokens, so it is no causal language model; extraction needs one")
    return net, tokenizer


@torch.no_grad()
def _first_logits(net: Any, mate: Tokens) -> Tensor:
    """After the first token of the text (2, 3), and after that of another text in the same batch."""
    return net(torch.tensor([[2, 3], mate])).logits[:, 0]


def _agree(logits: Tensor, others: Tensor) -> bool:
    return torch.allclose(logits, others, rtol=1e-4, atol=1e-4, equal_nan=True)

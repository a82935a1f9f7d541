"""GPT-2 in NumPy, over weights that it never copies and a paged KV cache."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import carpool

BLOCK_TOKENS = 8


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    positions: int
    epsilon: float

    @classmethod
    def read(cls, folder: Path) -> "Config":
        fields = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        kind = fields.get("model_type"), fields.get("activation_function", "gelu_new")
        if kind != ("gpt2", "gelu_new"):
            raise ValueError(f"the demo runs GPT-2 models, and {folder} holds a {kind[0]} model")
        sizes = (fields[name] for name in ("n_layer", "n_head", "n_embd", "n_positions"))
        return cls(*sizes, fields.get("layer_norm_epsilon", 1e-5))


class Cache:
    """Blocks of keys and values. A block id stands for the same tokens in every layer."""

    def __init__(self, config: Config, blocks: int) -> None:
        shape = (config.layers, blocks, BLOCK_TOKENS, 2, config.width)
        self.buffer = carpool.alloc(4 * math.prod(shape))
        self.array = np.frombuffer(self.buffer, np.float32).reshape(shape)
        self.layout = f"float32 {shape}".encode()

    def layers(self, region: carpool.Region | carpool.RemoteRegion) -> list[carpool.Blocks]:
        """One view for each layer, of this cache's region or a peer's with the same shape."""
        layer, block = self.array.strides[:2]
        count = self.array.shape[1]
        return [region.blocks(block, offset=i * layer, count=count) for i in range(len(self.array))]


class Model:
    def __init__(self, config: Config, weights: carpool.Segment) -> None:
        self.config = config
        tensors = weights.tensors()
        if any(tensor.dtype == "BF16" for tensor in tensors.values()):
            raise ValueError("the model has bfloat16 weights, which NumPy cannot compute with")
        self.weights = {
            name.removeprefix("transformer."): np.from_dlpack(tensor)
            for name, tensor in tensors.items()
        }

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(
            x.var(-1, keepdims=True) + self.config.epsilon
        )
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _attend(self, layer: int, x: np.ndarray, cache: Cache, slots: np.ndarray) -> np.ndarray:
        """`slots` has a row in the cache for every token so far; the last are those of `x`."""
        count, heads, width = len(x), self.config.heads, self.config.width
        projected = self._linear(f"h.{layer}.attn.c_attn", x).reshape(count, 3, width)
        rows = cache.array[layer].reshape(-1, 2, width)
        rows[slots[-count:]] = projected[:, 1:]
        keys, values = rows[slots].reshape(len(slots), 2, heads, -1).transpose(1, 2, 0, 3)
        queries = projected[:, 0].reshape(count, heads, -1).transpose(1, 0, 2)
        scores = queries @ keys.transpose(0, 2, 1) / math.sqrt(width / heads)
        scores[:, ~np.tri(count, len(slots), len(slots) - count, dtype=bool)] = -np.inf
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = scores / scores.sum(-1, keepdims=True) @ values
        return self._linear(
            f"h.{layer}.attn.c_proj", mixed.transpose(1, 0, 2).reshape(count, width)
        )

    def next_token(self, tokens: list[int], cached: int, cache: Cache, table: Sequence[int]) -> int:
        """Runs the tokens after the first `cached`, adding them to the blocks in `table`."""
        slots = (np.array(table)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
        embedding = self.weights["wte.weight"]
        x = embedding[tokens[cached:]].astype(np.float32)
        x += self.weights["wpe.weight"][cached : len(tokens)]
        for i in range(self.config.layers):
            x = x + self._attend(i, self._norm(f"h.{i}.ln_1", x), cache, slots[: len(tokens)])
            h = self._linear(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x))
            h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
            x = x + self._linear(f"h.{i}.mlp.c_proj", h)
        logits = self.weights.get("lm_head.weight", embedding) @ self._norm("ln_f", x[-1])
        # Greedy, except that no three tokens in a row come twice: small models loop.
        repeats = [
            tokens[i + 2] for i in range(len(tokens) - 2) if tokens[i : i + 2] == tokens[-2:]
        ]
        logits[repeats] = -np.inf
        return int(logits.argmax())

    def extend(self, tokens: list[int], length: int, cache: Cache, table: Sequence[int]) -> None:
        """All but the last of `tokens` are in the cache."""
        while len(tokens) < length:
            tokens.append(self.next_token(tokens, len(tokens) - 1, cache, table))

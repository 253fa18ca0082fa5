"""flash-attn's host code: the same tensors in the same order as its two flash_api.cpp, and a record of each launch.

Tensors are [batch, length, heads, width], or [total length, heads, width] where the lengths vary.
"""

import dataclasses
import functools
import itertools
import math

import torch
from torch import Tensor

from dryfit import _C


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cuda")


last_work: list[_C.Work] = []


def _lengths(offsets: Tensor | None, longest: int, total: int) -> list[int]:
    """Where the offsets are not known, every sequence is as long as it may be."""
    known = None if offsets is None else _C.known_values(offsets)
    if known is None:
        return [longest] * -(-total // max(longest, 1))
    return [end - start for start, end in itertools.pairwise(known.tolist())]


@functools.lru_cache(maxsize=1 << 14)
def _pairs_in_window(queries: int, keys: int, left: int, right: int) -> int:
    """The last query is aligned with the last key."""

    def up_to(offset: int) -> int:  # The pairs in which the key's position is at most the query's plus this.
        def sum_of_clipped(last: int) -> int:
            rising = min(max(last, 0), keys)
            return rising * (rising + 1) // 2 + max(last - keys, 0) * keys

        return sum_of_clipped(keys + offset) - sum_of_clipped(keys - queries + offset)

    return (up_to(right) if right >= 0 else queries * keys) - (up_to(-left - 1) if left >= 0 else 0)


@dataclasses.dataclass
class Attention:
    version: int
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    left: int = -1
    right: int = -1
    offsets_q: Tensor | None = None
    offsets_k: Tensor | None = None
    longest_q: int = 0
    longest_k: int = 0

    def __post_init__(self) -> None:
        self.card = torch.cuda.get_device_properties()
        self.is_ragged = self.offsets_q is not None
        self.batch = len(self.q) if self.offsets_q is None else len(self.offsets_q) - 1
        self.heads, self.width = self.q.shape[-2:]
        self.is_grouped = self.k.shape[-2] != self.heads
        self.longest_q = int(self.longest_q) if self.is_ragged else self.q.shape[1]
        self.longest_k = int(self.longest_k or self.k.shape[1])
        self.left = -1 if self.left >= self.longest_k - 1 else self.left
        self.right = -1 if self.causal or self.right >= self.longest_k - 1 else self.right
        self.is_local = max(self.left, self.right) >= 0
        self._check()

    def _check(self) -> None:
        """With flash-attn's own messages, which people search for."""
        dtypes = (torch.float16, torch.bfloat16, *[torch.float8_e4m3fn] * (self.version == 3))
        offsets = [each for each in (self.offsets_q, self.offsets_k) if each is not None]
        dimensions = 3 if self.is_ragged else 4
        for holds, message in (
            (self.card.major >= 8, "FlashAttention only supports Ampere GPUs or newer."),
            (self.version == 2 or self.card.major <= 9, "FlashAttention-3 has no kernels for cards after Hopper."),
            (self.q.dtype in dtypes, "FlashAttention only support fp16 and bf16 data type"),
            (self.q.dtype == self.k.dtype == self.v.dtype, "query, key and value must have the same dtype"),
            (all(each.is_cuda for each in (self.q, self.k, self.v, *offsets)), "Input tensors must be on CUDA"),
            (all(each.dtype == torch.int32 for each in offsets), "cu_seqlens must have dtype int32"),
            (self.q.dim() == dimensions, f"q must have {dimensions} dimensions, but has shape {tuple(self.q.shape)}"),
            (self.k.shape[-1] == self.width, "k must have the head dimension of q"),
            (self.version == 3 or self.v.shape == self.k.shape, "v must have the shape of k"),
            (self.width <= 256, "FlashAttention forward only supports head dimension at most 256"),
            (self.width % 8 == 0, "head_size should be a multiple of 8"),
            (self.heads % self.k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query"),
        ):
            if not holds:
                raise RuntimeError(message)

    def forward(self, dropout: float = 0.0, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each softmax's sum."""
        if out is None:
            out = output_for(self.version, self.q, self.v)
        log_sums = log_sums_for(self.q)
        splits = self._key_splits() if self.version == 2 and not (dropout or self.is_ragged) else 1
        _scratch = [_floats(splits, log_sums.numel(), size) for size in (1, self._padded_width()) if splits > 1]
        if self.version == 3 and (self.is_ragged or self.causal or self.is_local):
            _scratch.append(_floats(1 + 4 * _round_up(self.batch, 4) * self.is_ragged))  # The tile scheduler's.
        self._record("fwd", [self.q, self.k, self.v], [out, log_sums])
        return out, log_sums

    def backward(self, dout: Tensor, out: Tensor, gradients: list[Tensor], deterministic: bool) -> Tensor:
        """Fills the three gradients. Returns the first of its temporaries, as the real one does."""
        scratch = self._scratch_of_2(deterministic) if self.version == 2 else self._scratch_of_3()
        self._record("bwd", [dout, self.q, self.k, self.v, out], gradients)
        return scratch[0]

    def _padded_width(self) -> int:
        if self.version == 2:
            return _round_up(self.width, 32 if self.width <= 128 else 64)
        return next((size for size in (64, 96, 128, 192) if size >= max(self.width, self.v.shape[-1])), 256)

    def _key_splits(self) -> int:
        """With too few queries to fill the card, the keys are split among its multiprocessors too."""
        slots = 2 * self.card.multi_processor_count
        tiles = self.batch * self.heads * -(-self.longest_q // 64)
        if self.longest_q == 1 and not self.is_local:  # A group's heads then take the place of the queries.
            tiles = self.batch * self.k.shape[-2]
        blocks = -(-self.longest_k // (256 if self.width <= 64 else 128 if self.width <= 128 else 64))
        if tiles >= 0.8 * slots or not tiles * blocks:
            return 1
        efficiency = {
            splits: tiles * splits / slots / math.ceil(tiles * splits / slots)
            for splits in range(1, min(128, slots, blocks) + 1)
            if splits == 1 or -(-blocks // splits) != -(-blocks // (splits - 1))
        }
        least = 0.85 * max(efficiency.values())
        return next(splits for splits in efficiency if efficiency[splits] >= least)

    def _scratch_of_2(self, deterministic: bool) -> list[Tensor]:
        rows = len(self.q) + 128 * self.batch if self.is_ragged else self.batch * _round_up(self.longest_q, 128)
        copies = -(-self.card.multi_processor_count // (self.batch * self.heads)) if deterministic else 1
        scratch = [_floats(self.heads, rows), _floats(copies, rows, self.heads, self._padded_width())]
        # Shared heads get a gradient for each query head, which is then summed.
        return scratch + [self.k.new_empty(*self.k.shape[:-2], self.heads, self.width) for _ in "kv" * self.is_grouped]

    def _tile_of_3(self) -> tuple[int, int]:
        width = self._padded_width()
        if self.card.major == 9:
            queries = 128 if width == 64 else 80 if width == 128 and not (self.causal or self.is_local) else 64
            return queries, {192: 96, 256: 80}.get(width, 128)
        if self.card.minor == 0:
            return 128 if width == 64 else 64, {192: 80, 256: 64}.get(width, 128)
        return 32 if width == 256 else 64, {64: 128, 96: 128, 128: 96}.get(width, 64)

    def _scratch_of_3(self) -> list[Tensor]:
        def rows_of(tensor: Tensor, tile: int) -> int:
            if self.is_ragged:
                return _round_up(len(tensor) + self.batch * tile, tile)
            return self.batch * _round_up(tensor.shape[1], tile)

        query_tile, key_tile = self._tile_of_3()
        rows, width = rows_of(self.q, query_tile), self._padded_width()
        scratch = [_floats(self.heads, rows), _floats(self.heads, rows), _floats(self.heads, rows, width)]
        scratch += [_floats(self.k.shape[-2], rows_of(self.k, key_tile), width) for _ in "kv" * self.is_grouped]
        return [*scratch, _floats(-(-self.longest_q // query_tile), self.batch, self.heads)]

    def _record(self, name: str, reads: list[Tensor], writes: list[Tensor]) -> None:
        """FLOPs are counted as for torch's own attention, a causal mask's half included. A window's outside is not."""
        rows = self.q.shape[:-2].numel()
        queries = _lengths(self.offsets_q, self.longest_q, rows)
        keys = _lengths(self.offsets_k, self.longest_k, len(queries) * self.longest_k)
        window = (self.left, 0 if self.causal else self.right) if self.is_local else (-1, -1)
        pairs = sum(_pairs_in_window(*lengths, *window) for lengths in zip(queries, keys, strict=False))
        is_backward = name == "bwd"
        work = _C.Work(
            kind="attention",
            dtype=self.q.dtype,
            matrix=(len(queries) * self.heads, rows // max(len(queries), 1), pairs // max(rows, 1), self.width),
            flops=(2 if is_backward else 1) * 2 * self.heads * pairs * (self.width + self.v.shape[-1]),
        )
        work.causal, work.backward = self.causal and not self.is_local, is_backward
        work.by_cudnn = self.version == 3  # Like cuDNN's attention, it uses Hopper's wide instructions.
        last_work[:] = [work]
        _C.record_kernel(f"flash_attn_{self.version}::{'varlen_' * self.is_ragged}{name}", work, reads, writes)


def output_for(version: int, q: Tensor, v: Tensor) -> Tensor:
    if version == 2:
        return torch.empty_like(q)
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)


def log_sums_for(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


def attend_to_cache(
    version: int,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: Tensor | None,
    filled: Tensor | int | None,
    pages: Tensor | None,
    causal: bool,
    window: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Decoding: only the filled part of the cache is read, and the new keys are written into it."""
    room = caches[0].shape[1] * (1 if pages is None else pages.shape[1])
    if isinstance(filled, Tensor):
        known = _C.known_values(filled)
        filled = None if known is None else int(known.max())
    keys = room if filled is None else min(room, filled + (0 if new is None else new.shape[1]))
    k, v = (cache[:, :keys] for cache in caches)
    for cache in caches if new is not None else ():
        _C.forget_values(cache)
    return Attention(version, q, k, v, causal, *window, longest_k=max(keys, 1)).forward()

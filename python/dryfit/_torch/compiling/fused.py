"""Records the Triton kernels that Inductor generates. Their source tells what they move and compute."""

import ast
import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dryfit import _C, _rules
from dryfit._torch.compiling import flex
from dryfit._torch.compiling.origins import Tracker
from dryfit._torch.triton_source import Accesses, source_in

_EXTENT = re.compile(r"(x|y|z|r\d*_?)numel")
_KERNEL = re.compile(r"^\)\s*@triton\.jit\s+def (\w+)", re.MULTILINE)  # Its helpers have no second decorator.


class _Code:
    """What is read once from a kernel's source."""

    def __init__(self, text: str) -> None:
        source = source_in(text, _KERNEL.findall(text)[0])
        self.is_users = "triton_heuristics.user_autotune(" in text
        self.accesses = Accesses(source)
        self.parameters = [each.arg for each in source.definition.args.args if each.annotation is None or self.is_users]
        self.extents = [name for name in self.parameters if _EXTENT.fullmatch(name)]
        self._assignments = list(_assignments_in(source.definition))
        # A template names its operands afresh, since one tensor may be passed for several.
        self.operands = {name: value.id for name, value in self._assignments if isinstance(value, ast.Name)}
        self._sizes: dict[tuple[Any, ...], dict[str, Any]] = {}

    def sizes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The sizes that a template's first lines work out, from numbers and from its dynamic arguments."""
        known = {name: value for name, value in given.items() if isinstance(value, int)}
        if (key := tuple(known.values())) not in self._sizes:
            for name, value in self._assignments:
                with contextlib.suppress(NameError):
                    known[name] = eval(compile(ast.Expression(value), __file__, "eval"), {"__builtins__": {}}, known)
            self._sizes[key] = known
        return self._sizes[key]


def _assignments_in(function: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, value


_code_of = functools.lru_cache(maxsize=4096)(_Code)


class FusedKernel:
    def __init__(self, name: str, text: str, tracker: Tracker) -> None:
        self._name, self._tracker = re.sub(r"_\d+$", "", name), tracker
        self._code = _code_of(text)
        reduces = name.startswith(("triton_red", "triton_per", "triton_spl"))
        self._kind = None if self._code.accesses.multiplies else "reduction" if reduces else "elementwise"
        self._work_by_bytes: dict[float, _C.Work] = {}

    def run(self, *args: Any, **_launch: Any) -> None:
        code = self._code
        given = dict(zip(code.parameters, args, strict=False))
        if code.is_users:
            _rules.run_triton_kernel(self._name, self._name, args, {}, given, code.accesses)
            return
        # A tensor moves once, or only in part if the kernel's loops are too short to reach all of it.
        reach = math.prod([given[name] for name in code.extents] or [math.inf])
        moved, reads, writes = 0.0, list[torch.Tensor](), list[torch.Tensor]()
        for counts, tensors in ((code.accesses.loads, reads), (code.accesses.stores, writes)):
            for name, tensor in given.items():
                if name in counts and isinstance(tensor, torch.Tensor):
                    moved += min(tensor.numel(), counts[name] * reach) * tensor.itemsize
                    tensors.append(tensor)
        work = self._attention(given) if "KV_NUM_BLKS" in code.operands else self._streaming(moved)
        _C.record_kernel(self._name, work, reads, writes)

    def _streaming(self, moved: float) -> _C.Work:
        if moved not in self._work_by_bytes:
            work = self._work_by_bytes[moved] = _rules.work_of(self._name, {"kind": self._kind, "bytes_moved": moved})
            work.form, work.checked = _C.KernelForm.fused, self._kind is not None
        return self._work_by_bytes[moved]

    def _attention(self, given: Mapping[str, Any]) -> _C.Work:
        sizes = self._code.sizes(given)
        query, partial, full = (given[self._code.operands[name]] for name in ("Q", "KV_NUM_BLKS", "FULL_KV_NUM_BLKS"))
        blocks = sizes.get("SPARSE_Q_BLOCK_SIZE", sizes["Q_LEN"]), sizes["SPARSE_KV_BLOCK_SIZE"]
        shape = flex.Shape(sizes.get("ZQ") or sizes["Z"], sizes["HQ"], sizes["Q_LEN"], sizes["KV_LEN"], *blocks)
        share = flex.listed_share(shape, partial, full) or self._tracker.attended_share(shape) or 1
        width = (sizes["QK_HEAD_DIM"] + sizes["V_HEAD_DIM"]) // 2
        matrix = (shape.batch * shape.heads, shape.queries, math.ceil(shape.keys * share), width)
        is_backward = "DQ" in self._code.operands
        flops = (8 if is_backward else 4) * math.prod(matrix)
        work = _C.Work(kind="attention", dtype=query.dtype, matrix=matrix, flops=flops)
        work.backward = is_backward
        return work

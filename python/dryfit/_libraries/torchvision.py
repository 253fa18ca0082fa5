"""torchvision: its data sets and pretrained weights, where they would have to be downloaded."""

import inspect
import os
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch

from dryfit._hooks.process import Process
from dryfit._torch.any_weights import AnyWeights


class _DataSet(NamedTuple):
    rows: Mapping[str, int]
    classes: int
    shape: tuple[int, ...]
    is_in_files: bool = False
    """Its images vary in size, and `shape` is a usual one."""


_MNIST = _DataSet({"train": 60_000, "test": 10_000}, 10, (28, 28))
_PHOTO = (375, 500, 3)
_DATA_SETS = {
    "MNIST": _MNIST,
    "FashionMNIST": _MNIST,
    "KMNIST": _MNIST,
    "CIFAR10": _DataSet({"train": 50_000, "test": 10_000}, 10, (32, 32, 3)),
    "CIFAR100": _DataSet({"train": 50_000, "test": 10_000}, 100, (32, 32, 3)),
    "SVHN": _DataSet({"train": 73_257, "test": 26_032, "extra": 531_131}, 10, (3, 32, 32)),
    "STL10": _DataSet(
        {"train": 5_000, "test": 8_000, "unlabeled": 100_000, "train+unlabeled": 105_000}, 10, (3, 96, 96)
    ),
    "Food101": _DataSet({"train": 75_750, "test": 25_250}, 101, (512, 512, 3), True),
    "Flowers102": _DataSet({"train": 1_020, "val": 1_020, "test": 6_149}, 102, _PHOTO, True),
    "OxfordIIITPet": _DataSet({"trainval": 3_680, "test": 3_669}, 37, _PHOTO, True),
    "DTD": _DataSet({"train": 1_880, "val": 1_880, "test": 1_880}, 47, _PHOTO, True),
    "ImageNet": _DataSet({"train": 1_281_167, "val": 50_000}, 1_000, _PHOTO, True),
}
_STOOD_IN = "_dryfit_rows"


def _fill(data_set: Any, known: _DataSet, given: dict[str, Any]) -> None:
    rows = known.rows[given.get("split") or ("train" if given["train"] else "test")]
    labels = numpy.arange(rows) % known.classes
    data: Any = numpy.zeros((1 if known.is_in_files else rows, *known.shape), numpy.uint8)
    is_mnist = known is _MNIST
    vars(data_set).update(
        data=torch.from_numpy(data) if is_mnist else data,
        targets=torch.from_numpy(labels) if is_mnist else labels.tolist(),
        labels=labels,
        classes=getattr(data_set, "classes", None) or [str(each) for each in range(known.classes)],
    )
    vars(data_set).setdefault("class_to_idx", {name: place for place, name in enumerate(data_set.classes)})
    for name in ("transform", "target_transform"):
        vars(data_set).setdefault(name, given.get(name, given.get("kwargs", {}).get(name)))
    if known.is_in_files:
        vars(data_set)[_STOOD_IN] = rows


def _count(original: Any, data_set: Any) -> Any:
    return vars(data_set).get(_STOOD_IN) or original(data_set)


def _read(original: Any, data_set: Any, index: int) -> Any:
    if _STOOD_IN not in vars(data_set):
        return original(data_set, index)
    from PIL import Image

    pairs = zip(
        (Image.fromarray(data_set.data[0]), data_set.targets[index]),
        (data_set.transform, data_set.target_transform),
        strict=True,
    )
    return tuple(change(value) if change else value for value, change in pairs)


def stand_in_for_data_sets(process: Process, module: Any) -> None:
    def build(original: Any, data_set: Any, /, *args: Any, **kwargs: Any) -> None:
        name = next(each.__name__ for each in type(data_set).__mro__ if each.__module__.startswith("torchvision."))
        call = inspect.signature(original).bind(data_set, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if name not in _DATA_SETS or given.get("target_types", "category") != "category":
            return original(data_set, *args, **kwargs)  # type: ignore[no-any-return]
        given |= {"download": False} if "download" in given else {}
        try:
            original(*call.args, **call.kwargs)
        except (RuntimeError, FileNotFoundError, ImportError):
            process.made_up(values=False)
            _fill(data_set, _DATA_SETS[name], given)
            process.assume(f"torchvision's {name} is not here. Blank images stood in for it, as many as it has.")

    for name, known in _DATA_SETS.items() if process.is_virtual else ():
        owner = getattr(module, name)
        if "__init__" in vars(owner):
            process.patches.wrap(owner, "__init__", build)
        if known.is_in_files:
            process.patches.wrap(owner, "__len__", _count)
            process.patches.wrap(owner, "__getitem__", _read)


def get_state_dict(process: Process, original: Any, weights: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = os.path.basename(urllib.parse.urlparse(weights.url).path)
    folder = kwargs.get("model_dir") or os.path.join(torch.hub.get_dir(), "checkpoints")
    if not process.is_virtual or os.path.exists(os.path.join(folder, name)):
        return original(weights, *args, **kwargs)
    process.has_made_up_weights = True
    process.assume("torchvision's pretrained weights were not downloaded: each model gave its own shapes.")
    return AnyWeights()

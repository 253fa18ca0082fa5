"""Hugging Face's datasets: of a large one on the Hub, only the first files are read."""

import itertools
import os
import sys
from typing import Any

from dryfit._hooks.process import Process

_LARGE_BYTES = 10**9
_BYTES_READ = 10**8


def _keep_first_files(builder: Any, sizes: dict[str, list[int]]) -> None:
    for split, files in list(builder.config.data_files.items()):
        count = max(sum(total <= _BYTES_READ for total in itertools.accumulate(sizes[split])), 1)
        builder.config.data_files[split] = type(files)(files[:count], files.origin_metadata[:count])
    builder.info.splits = builder.info.download_size = builder.info.dataset_size = None


def download_and_prepare(process: Process, original: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    splits = getattr(builder.config, "data_files", None) or {}
    is_on_the_hub = splits and all(str(file).startswith("hf://") for files in splits.values() for file in files)
    if not process.is_virtual or not is_on_the_hub or os.path.exists(builder.cache_dir):
        return original(builder, *args, **kwargs)
    hub = sys.modules["huggingface_hub"].HfFileSystem(
        endpoint=sys.modules["datasets"].config.HF_ENDPOINT, token=builder.token
    )
    sizes = {split: [hub.size(file) for file in files] for split, files in splits.items()}
    if (total := sum(map(sum, sizes.values()))) > _LARGE_BYTES:
        _keep_first_files(builder, sizes)
        read = sum(sum(sizes[split][: len(files)]) for split, files in splits.items())
        if read < total:
            process.made_up()  # A later run must not take this part for the whole.
            process.unread_data = builder.repo_id
            process.assume(
                f"Of the {total / 1e9:,.1f} GB of {builder.repo_id}, the first {read / 1e9:,.2g} GB were read."
            )
            kwargs["verification_mode"] = "no_checks"
    return original(builder, *args, **kwargs)

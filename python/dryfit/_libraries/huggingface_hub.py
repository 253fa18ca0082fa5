"""The Hugging Face Hub's client: nothing is uploaded, and of weights only their headers are downloaded."""

import contextvars
import json
import sys
from typing import Any

from dryfit import _weight_files
from dryfit._hooks.process import Process
from dryfit._libraries.safetensors import hollow

_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder", "delete_files")
_SKIPPED = "Nothing was written to the Hugging Face Hub."
_is_from_a_model = contextvars.ContextVar("is_from_a_model", default=False)


def _keep_in(process: Process, url: str) -> None:
    process.assume(_SKIPPED)
    process.keep_in("request", f"POST {url}")
    process.made_up()


def skip_write(process: Process, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It seems to succeed, so that the script goes on. `original` is a method of HfApi, bound or not."""
    hub = sys.modules["huggingface_hub.hf_api"]
    api, *args = (original.__self__, *args) if hasattr(original, "__self__") else args  # type: ignore[assignment]
    name, repository = original.__name__, str(kwargs.get("repo_id") or kwargs.get("from_id") or next(iter(args), ""))
    _keep_in(process, f"{api.endpoint}/{repository} ({name})")
    url = f"{hub.constants.ENDPOINT}/{repository if '/' in repository else f'user/{repository}'}"
    result = None
    if name == "create_repo":
        result = hub.RepoUrl(url)
    elif name in _COMMITS:
        result = hub.CommitInfo(commit_url=f"{url}/commit/0", commit_message="", commit_description="", oid="0" * 40)
    return api.run_as_future(lambda: result) if kwargs.get("run_as_future") else result


def skip_git_push(process: Process, _original: Any, repository: Any, /, *_args: Any, **_kwargs: Any) -> str:
    _keep_in(process, f"{repository.git_remote_url()} (git push)")
    return str(repository.git_head_commit_url())


def note_repository(_process: Process, original: Any, /, **arguments: Any) -> Any:
    """`download` gets only the address of a storage server, which does not tell a model from a data set."""
    token = _is_from_a_model.set(arguments["repo_type"] == "model")
    try:
        return original(**arguments)
    finally:
        _is_from_a_model.reset(token)


def _first_bytes(url: str, headers: dict[str, str], count: int) -> bytes:
    """They are streamed, in case the server ignores the range."""
    from huggingface_hub import constants, utils

    wanted = {**headers, "Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    options = {"headers": wanted, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    http: Any = utils._http
    uses_httpx = hasattr(http, "http_stream_backoff")  # Before release 1.0 it uses requests.
    received = b""
    with (
        http.http_stream_backoff("GET", url, **options)
        if uses_httpx
        else http.http_backoff("GET", url, stream=True, **options)
    ) as response:
        http.hf_raise_for_status(response)
        for chunk in response.iter_bytes() if uses_httpx else response.iter_content(1 << 16):
            if len(received := received + chunk) >= count:
                break
    return received[:count]


def download(process: Process, original: Any, /, **arguments: Any) -> None:
    url, headers, destination = (arguments[name] for name in ("url_to_download", "headers", "destination_path"))
    is_needed = arguments["force_download"] or not destination.exists()
    if process.is_virtual and is_needed and _is_from_a_model.get() and arguments["filename"].endswith(".safetensors"):
        length = hollow.LENGTH
        (size,) = length.unpack(_first_bytes(url, headers, length.size))
        header = json.loads(_first_bytes(url, headers, length.size + size)[length.size :])
        if _weight_files.weights_among(arguments["filename"], hollow.sizes_in(header)):
            hollow.write(destination, header)
            process.assume(hollow.NOT_DOWNLOADED)
            return
    original(**arguments)

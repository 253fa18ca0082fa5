"""The Hugging Face Hub's client: nothing is uploaded, and of weights only their headers are downloaded."""

from __future__ import annotations

import functools
import json
import re
from typing import TYPE_CHECKING, Any

from dryfit._errors import Error
from dryfit._libraries import Library
from dryfit._libraries.safetensors import hollow

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library("huggingface_hub", newest_known="2.8", environment={"HF_HUB_DISABLE_TELEMETRY": "1"})

_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder", "delete_files")
_OTHER_WRITES = (
    *("create_branch", "create_tag", "delete_branch", "delete_tag", "delete_repo", "update_repo_settings"),
    *("preupload_lfs_files", "super_squash_history"),
)
# These are sent as POST, but only ask.
_QUESTIONS = re.compile(r"/(paths-info|validate-yaml)\b")
_SKIPPED = "Nothing was written to the Hugging Face Hub."


@library.on_gpu("huggingface_hub.hub_mixin")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.PyTorchModelHubMixin, "save_pretrained", "push_to_hub")


@library.in_command("huggingface_hub.hf_api")
def _skip_writes(process: Process, module: Any) -> None:
    """The usual ones seem to succeed, so that the script goes on."""

    def skip(name: str, original: Any, api: Any, *args: Any, **kwargs: Any) -> Any:
        process.assume(_SKIPPED)
        process.made_up()
        repository = str(kwargs.get("repo_id") or next(iter(args), ""))
        url = f"{api.endpoint}/{repository if '/' in repository else f'user/{repository}'}"
        result = None
        if name == "create_repo":
            result = module.RepoUrl(url, endpoint=api.endpoint)
        elif name in _COMMITS:
            result = module.CommitInfo(f"{url}/commit/0", "", "", oid="0" * 40, _endpoint=api.endpoint)
        return api.run_as_future(lambda: result) if kwargs.get("run_as_future") else result

    for name in ("create_repo", *_COMMITS, *_OTHER_WRITES):
        process.patches.wrap(module.HfApi, name, functools.partial(skip, name))
        process.patches.set(module, name, getattr(module.api, name))


@library.in_command("huggingface_hub.utils._http")
def _refuse_other_writes(process: Process, module: Any) -> None:
    def check(original: Any, request: Any) -> Any:
        path = request.url.path
        changes = request.method not in ("GET", "HEAD") and not _QUESTIONS.search(path)
        if "write-token" in path or (changes and re.search(r"/api/|\.git/", path)):
            raise Error(f"dryfit writes nothing to the Hub, so it refused {request.method} {path}. Skip that call.")
        return original(request)

    process.patches.wrap(module, "hf_request_event_hook", check)


@library.in_command("huggingface_hub.file_download")
def _download_only_headers(process: Process, module: Any) -> None:
    def first_bytes(url: str, headers: dict[str, str], count: int) -> bytes:
        wanted = {**headers, "Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        received = b""
        # It is streamed, in case the server ignores the range.
        with module.http_stream_backoff(
            "GET", url, headers=wanted, timeout=module.constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            module.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                if len(received := received + chunk) >= count:
                    break
        return received[:count]

    def download(original: Any, **arguments: Any) -> None:
        url, headers, destination = (arguments[name] for name in ("url_to_download", "headers", "destination_path"))
        if not (process.fetches_no_weights and arguments["filename"].endswith(".safetensors")):
            original(**arguments)
        elif arguments["force_download"] or not destination.exists():
            length = hollow.LENGTH
            (size,) = length.unpack(first_bytes(url, headers, length.size))
            header = json.loads(first_bytes(url, headers, length.size + size)[length.size :])
            hollow.write(destination, header)
            process.assume("No weights were downloaded: the headers of their safetensors files gave the shapes.")

    process.patches.wrap(module, "_download_to_tmp_and_move", download)

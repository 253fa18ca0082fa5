"""MLflow, kept in a folder that is thrown away, whichever server the script names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library(
    "mlflow", newest_known="3.18", environment={"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
)


def _answer_with_our_folder(process: Process, module: Any, *names: str) -> None:
    for name in names:
        process.patches.wrap(module, name, lambda *_args, **_kwargs: f"file://{process.folder}/mlflow")


@library.in_command("mlflow.tracking._tracking_service.utils")
def _track_locally(process: Process, module: Any) -> None:
    _answer_with_our_folder(process, module, "get_tracking_uri", "_resolve_tracking_uri")


@library.in_command("mlflow.tracking._model_registry.utils")
def _register_locally(process: Process, module: Any) -> None:
    _answer_with_our_folder(process, module, "get_registry_uri", "_resolve_registry_uri")


@library.in_command("mlflow.store.tracking.file_store")
def _keep_artifacts_local(process: Process, module: Any) -> None:
    process.patches.force(module.FileStore, "create_experiment", artifact_location=None)

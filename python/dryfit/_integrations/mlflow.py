"""MLflow, kept local in a dry run."""

import os
import tempfile

from dryfit._integrations import Library

library = Library(
    "mlflow",
    newest_known="3.18",
    environment={
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "MLFLOW_TRACKING_URI": "file://" + os.path.join(tempfile.gettempdir(), f"dryfit-mlflow-{os.getuid()}"),
    },
)

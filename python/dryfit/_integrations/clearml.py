"""ClearML, kept offline in a dry run."""

from dryfit._integrations import Library

library = Library("clearml", newest_known="2.0", environment={"CLEARML_OFFLINE_MODE": "1"})

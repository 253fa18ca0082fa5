"""Comet, kept offline in a dry run."""

from dryfit._integrations import Library

library = Library(
    "comet_ml", newest_known="3.59", environment={"COMET_START_ONLINE": "0", "COMET_DISABLE_AUTO_LOGGING": "1"}
)

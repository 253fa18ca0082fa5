"""Neptune, kept offline in a dry run."""

from dryfit._integrations import Library

library = Library("neptune", newest_known="1.14", environment={"NEPTUNE_MODE": "debug"})

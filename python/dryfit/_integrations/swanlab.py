"""SwanLab, switched off in a dry run."""

from dryfit._integrations import Library

library = Library("swanlab", newest_known="0.6", environment={"SWANLAB_MODE": "disabled"})

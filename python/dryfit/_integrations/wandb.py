"""Weights & Biases, switched off in a dry run."""

from dryfit._integrations import Library

library = Library("wandb", newest_known="0.32", environment={"WANDB_MODE": "disabled"})

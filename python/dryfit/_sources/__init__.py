"""The source of FILE.py:FUNCTION. The other model sources are in `_models`."""


def register() -> None:
    from dryfit import _models

    _models.register()

"""Adapters: the functions that the rows of _hooks/manifest.py name. Each module is imported only with its library."""

"""Changing other packages, and the process in which that happens. Nothing here needs torch."""

"""Following a script to its end: skipping what repeats, and saying what was not reached."""

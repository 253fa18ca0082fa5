"""Looking beyond a script's first steps: at its largest batch, its validation, its later epochs and its growth."""

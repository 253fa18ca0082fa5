"""Lightning under its older name."""

from dryfit._libraries import Library, lightning

library = Library("pytorch_lightning", newest_known=lightning.library.newest_known)
library.in_command("pytorch_lightning.loops.fit_loop")(lightning.look_ahead)

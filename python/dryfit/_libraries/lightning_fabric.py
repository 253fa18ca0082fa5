"""Lightning, as the package pytorch-lightning ships it."""

from dryfit._libraries import Library
from dryfit._libraries.lightning import save_without_buffer

library = Library("lightning_fabric", newest_known="2.6")
library.in_command("lightning_fabric.utilities.cloud_io")(save_without_buffer)

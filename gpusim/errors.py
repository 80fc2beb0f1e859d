"""How gpusim tells a user that something is wrong."""

import logging

log = logging.getLogger("gpusim")


class GpusimError(ValueError):
    """A problem the user can fix. The message is one line that names the cause and the fix."""

"""The logger `memfit`. INFO has each plan that is made, and DEBUG why a call left the follower."""

import logging

logger = logging.getLogger("memfit")

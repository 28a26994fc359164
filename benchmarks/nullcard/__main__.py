"""`python -m nullcard ARGS...` is `python ARGS...` on the null card."""

import sys

from nullcard import restart_on_the_card

restart_on_the_card(sys.argv[1:])

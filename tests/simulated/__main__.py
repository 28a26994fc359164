"""memfit's command line, in a process that has the simulated accelerator."""

from memfit.cli import main

main()

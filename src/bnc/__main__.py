"""`python -m bnc` runs the command."""

from bnc.cli import main

main()

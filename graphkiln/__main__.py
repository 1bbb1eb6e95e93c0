"""`python -m graphkiln`."""

from graphkiln.cli import main

main()

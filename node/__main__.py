"""Makes `python -m node` the same as the `muster` command."""

from node.cli.main import main

main()

"""The command line. Commands import slow modules inside their functions, so that `--help` starts quickly."""

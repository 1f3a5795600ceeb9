"""The command line. Each subcommand is a module with a summary docstring, `add_arguments` and `run_command`."""

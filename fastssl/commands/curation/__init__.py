"""The subcommands that search a source for images."""

"""The loss terms that `--method` selects."""

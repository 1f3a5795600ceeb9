"""Reads labels, splits and groups from annotation files, which are called tables here.

`reader.read_tables` is the entry point. `discovery` selects the files, `parsing` and `columns` turn each into columns,
and `table` resolves its rows to images through `matching`. The `*_column` modules decide what each column holds.
"""

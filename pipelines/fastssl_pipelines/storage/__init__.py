"""The on-disk formats of prepared datasets."""

"""Data curation with a frozen backbone: `select`, `predict` and `similar`."""

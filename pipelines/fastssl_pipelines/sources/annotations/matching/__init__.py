"""Matches a table's rows to image files. A row never matches a file that it contradicts."""

"""Errors, logging, threads and file utilities that all packages share."""

"""Infers each file's split, label and groups from a listing. `inference.SourceLayout` is the entry point.

It skips `masks`, joins `band_files`, reads the annotation files, and marks `splits`, `group_directories` and `classes`
on the directory `tree`, in that order. `group_keys` then assigns each image its groups.
"""

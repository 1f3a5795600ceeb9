"""Stores a dataset's images in stages. Each stage is divided among the ranks, and resumes from its finished files.

1. Images are decoded into segments, which are keyed by source sample (`segments`, `spool`).
2. High-bit-depth images are scaled, once their range is known (`scaling`).
3. Rank 0 assigns the splits and the order, and keeps the shards that need no change (`increments`).
4. Each segment is sorted into that order (`shuffle`), and the segments are merged into shards (`split_files`).
"""

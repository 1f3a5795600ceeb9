"""Runs fastssl with segments and shards that are small enough for little data to have many.

Usage: small_parts.py SEGMENT_BYTES SHARD_SAMPLES COMMAND...
"""

import sys

from fastssl import cli
from fastssl_pipelines.preparation.writing import segments
from fastssl_pipelines.storage import shards

if __name__ == "__main__":
    segments.MAX_SEGMENT_BYTES, shards.MAX_SHARD_SAMPLES = map(int, sys.argv[1:3])
    cli.main(sys.argv[3:])

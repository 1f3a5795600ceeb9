"""Convert a source of images to the format that training reads."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl_pipelines.utils.url_arguments import register_urls


def add_arguments(parser: ArgumentParser) -> None:
    common.add_source(parser, nargs="+")
    from_help = "Local copy of a built-in data set, instead of a download."
    parser.add_argument("--from", dest="from_", metavar="PATH", help=from_help)
    parser.add_argument("--out", metavar="DIR", help="Output directory or URL. Default: under FASTSSL_HOME.")
    format_help = (
        "Storage format: FFCV files, or WebDataset shards with DALI indexes. Default: beton, or wds for a URL."
    )
    parser.add_argument("--format", choices=("beton", "wds"), help=format_help)
    parser.add_argument("--size", type=int, metavar="N", help="Maximum shorter edge in pixels. Default: 256.")
    encoding_help = "Pixel encoding. Default: auto, which is raw up to 128 x 128 pixels."
    parser.add_argument("--encoding", choices=("auto", "raw", "jpeg"), help=encoding_help)
    common.add_config_options(parser, *common.LAYOUT_OPTIONS, *common.MASK_OPTIONS, *common.DECODING_OPTIONS)
    parser.add_argument("--overwrite", action="store_true", help="Write to an --out that contains other files or data.")


def _prepare_on_all_ranks(options: dict[str, Any]) -> None:
    import torch

    from fastssl.runtime.distributed import init_distributed
    from fastssl.runtime.signals import stop_on_launcher_exit

    stop_on_launcher_exit()
    options = {name: register_urls(value) for name, value in options.items()}  # each rank needs the credentials
    with init_distributed(torch.device("cpu")) as distributed:
        description = distributed.run_with_rank_pool(lambda: str(fastssl.prepare(**options)))
        if distributed.is_main_process:
            common.print_lines(f"Prepared {description}")


def run_command(**options: Any) -> None:
    if common.is_torchrun_worker():
        _prepare_on_all_ranks(options)
    else:
        common.print_lines(f"Prepared {fastssl.prepare(**options)}")

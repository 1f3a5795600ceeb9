"""Launch options that only some Triton backends support."""

import torch


def get_register_limit_option(register_count: int) -> dict[str, int]:
    """Return the option that caps registers per thread. The AMD backend rejects it."""
    return {} if torch.version.hip else {"maxnreg": register_count}

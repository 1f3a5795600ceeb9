"""Mirrors of the Hugging Face Hub advise an HF_HUB_ETAG_TIMEOUT of decades, which overflows in httpcore2 2.19."""

MAX_TIMEOUT_SECONDS = 24 * 3600


def limit_hub_timeout() -> None:
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)

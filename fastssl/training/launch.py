"""`--devices N`: one worker process for each local device, started by torchrun's launcher."""

import ast
import json
import logging
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX
from fastssl.config.methods import CUSTOM_METHOD
from fastssl.engine.trainer import CustomObjects
from fastssl.objectives.base import LossTerm
from fastssl.objectives.custom import is_literal
from fastssl.runtime.hardware import resolve_device
from fastssl.runtime.signals import get_stop_signals, handle_stop_signals
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import URLS_VARIABLE, export_registered_urls
from fastssl_pipelines.utils.threads import get_core_count

SHUTDOWN_TIMEOUT_SECONDS = 3600  # after a stop signal, the workers finish their step and save a checkpoint
LAUNCHER_VARIABLES = ("OMP_NUM_THREADS", "PYTHONPATH", "TORCHELASTIC_SIGNALS_TO_HANDLE", URLS_VARIABLE)


@contextmanager
def _isolate_launcher(world_size: int, shares_import_path: bool) -> Iterator[None]:
    """Set the workers' environment and mute torch's launcher. Restore the environment and signal handlers on exit."""
    saved_variables = {name: os.environ.get(name) for name in LAUNCHER_VARIABLES}
    disabled_level = logging.root.manager.disable
    if shares_import_path:
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    os.environ[URLS_VARIABLE] = export_registered_urls()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, get_core_count() // world_size)))
    logging.disable(logging.ERROR)  # the workers print their own errors
    try:
        with handle_stop_signals(lambda signum: sys.exit(128 + signum)):
            yield
    finally:
        logging.disable(disabled_level)
        for name, value in saved_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _make_loss_reference(term: type[LossTerm]) -> tuple[str, str]:
    """Return the import path of `term`, and the `repr` of the attributes that `configure` set on it."""
    attributes: dict[str, Any] = {}
    while "_configured" in vars(term):
        attributes, term = vars(term)["_configured"] | attributes, term.__bases__[0]
    path = f"{term.__module__}:{term.__qualname__}"
    if not is_literal(attributes):
        raise UsageError(
            f"workers cannot rebuild {term.__name__}, because configure() set a value that is not a literal: "
            "set it in a subclass, or run your script with torchrun"
        )
    with suppress(ValueError, ImportError, AttributeError):
        if term.__module__ != "__main__" and resolve_name(path) is term:
            return path, repr(attributes)
    raise UsageError(
        f"workers cannot import {term.__name__}: define it at the top level of a module that your script imports, "
        "or remove devices and run your script with torchrun"
    )


def import_losses(options: dict[str, Any]) -> dict[str, Any]:
    """In a worker, return `options` with the classes that the launching process passed as `loss_references`."""
    options, terms = dict(options), []
    for path, attributes in options.pop("loss_references"):
        try:
            terms.append(resolve_name(path).configure(**ast.literal_eval(attributes)))
        except (ImportError, AttributeError) as error:
            raise UsageError(f"workers cannot import {path} ({error}): run your script with torchrun") from None
    if options.get("method") == CUSTOM_METHOD:
        options["method"] = terms.pop(0)
    return options | {"losses": terms}


def launch_workers(options: dict[str, Any], world_size: int, custom: CustomObjects | None = None) -> None:
    """Train in `world_size` processes and wait for them. Stop signals are forwarded to them.

    Args:
        options: JSON-serialisable keyword arguments of `fastssl.train`, with `out` set.
        custom: The objects that `options` describes. Workers import the loss classes.

    Raises:
        SystemExit: With the status of the first worker that failed, or 128 plus the signal number.
    """
    loss_classes, teacher_modules = custom or CustomObjects()
    for name in (options.get("backbone", ""), *teacher_modules):
        if name.startswith(CUSTOM_MODULE_PREFIX):
            raise UsageError(
                f"workers cannot rebuild {name}: remove devices={world_size} and run your script with torchrun"
            )
    if loss_classes:
        options = options | {"loss_references": [_make_loss_reference(term) for term in loss_classes]}
    if resolve_device(options.get("device", "auto")).type == "cuda" and world_size > torch.cuda.device_count():
        raise UsageError(f"--devices {world_size} needs as many GPUs, but torch finds {torch.cuda.device_count()}")
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=world_size,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.devnull),
        signals_to_handle=",".join(signum.name for signum in get_stop_signals()),
    )
    config.shutdown_timeout = SHUTDOWN_TIMEOUT_SECONDS  # not a constructor argument in torch 2.11, which waits 30 s
    serialized_options = json.dumps(options).replace("$", r"\u0024")  # the launcher expands $-templates in arguments
    try:
        with _isolate_launcher(world_size, shares_import_path=bool(loss_classes)):
            elastic_launch(config, sys.executable)("-m", "fastssl", "train", f"--as-json={serialized_options}")
    except SignalException as error:
        raise SystemExit(128 + error.sigval) from None
    except ChildFailedError as error:
        status = next(iter(error.failures.values())).exitcode
        raise SystemExit(status if status > 0 else 128 - status) from None

"""`fastssl.train`. A run goes through these stages, in this order:

    resolve_config -> TrainConfig -> build_run_spec -> RunSpec -> build_trainer -> Trainer.train -> finalize_run

A resumed run loads its `RunSpec` with `load_run_spec` instead.
"""

import gc
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastssl.config.model_names import format_model_name
from fastssl.config.train_config import TrainConfig
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.loggers import MetricsCallback, MetricsLogger, check_loggers
from fastssl.engine.trainer import CustomObjects, Trainer
from fastssl.models.lora import merge_adapters
from fastssl.models.transformers_backbone import wrap_if_transformers
from fastssl.models.weights import save_weights
from fastssl.reports.report import report
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.checkpoints import load_checkpoint
from fastssl.runs.datasets import make_paths_absolute, open_config_dataset
from fastssl.runs.run_directory import RunDirectory, create_run_directory
from fastssl.runs.spec import RunSpec
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl.runtime.distributed import DistributedContext, init_distributed, is_distributed_launch
from fastssl.runtime.signals import stop_on_launcher_exit
from fastssl.training import custom_arguments
from fastssl.training.batch_size_finder import check_peak_memory, suggest_batch_size_on_oom
from fastssl.training.finalization import finalize_run
from fastssl.training.finetuning.probe import initialize_head
from fastssl.training.launch import launch_workers
from fastssl.training.resume import load_run_spec, open_resumed_dataset
from fastssl.training.run_spec import build_run_spec
from fastssl.training.summary import log_run_start, log_run_summary
from fastssl_pipelines.preparation.prepare import find_dataset
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.locks import acquire_shared_lock
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls


@accept_urls("out")
def train(
    recipe: str | Path | None = None,
    out: str | Path | None = None,
    *,
    callback: MetricsCallback | None = None,
    **options: Any,
) -> Path:
    """Pretrain a backbone, or resume the run in `out`, and return the run directory.

    Args:
        recipe: The name of a built-in recipe, or a TOML file. The default depends on the options and the device.
        out: The run directory. The default is a new directory under runs/. For a URL, the result is its local copy.
        callback: Called with each row of metrics.jsonl, as a dict.
        **options: The options of `fastssl train`, with underscores. `backbone` may also be an `nn.Module` that maps
            images [N, C, H, W] to features [N, D]; a copy of it is trained. `data` may also be a torch `Dataset`
            or an array. `method` may also be a subclass of `LossTerm`, and `losses` lists subclasses to add to it.
            A `teacher` may also be an `nn.Module`.
    """
    stop_on_launcher_exit()
    module = options["backbone"] if isinstance(options.get("backbone"), nn.Module) else None
    if module is not None:
        options["backbone"], module = format_model_name(module), wrap_if_transformers(module)
    options, custom = custom_arguments.extract_custom_objects(options)
    arguments = TrainArguments.parse(recipe, out, options)
    config = resolve_config(arguments, "cuda" if torch.cuda.is_available() else "cpu")
    device = hardware.resolve_device(config.system.device)
    check_loggers(config, callback)
    if config.system.devices > 1 and not is_distributed_launch():
        return _train_in_workers(arguments, config, custom)
    with init_distributed(device) as distributed:
        start_time = time.monotonic()
        # Only rank 0 is certain to see the run directory, so its result applies to all ranks.
        arguments, config = distributed.run_on_main_process(lambda: (arguments, config))
        custom_arguments.check_resumed_losses(arguments)
        custom_arguments.check_resumed_teacher_names(arguments, custom)
        dataset = _open_training_dataset(arguments, config, distributed, module)
        custom_arguments.check_resumed_teacher_hashes(arguments, custom, dataset)
        if dataset:
            resources = Resources(dataset, device, distributed, custom)
            if arguments.saved_spec:
                spec, backbone = load_run_spec(RunDirectory(str(out)), arguments.saved_spec, config, resources, module)
            else:
                spec, backbone = build_run_spec(arguments, make_paths_absolute(config), resources, module, start_time)
            run = _run_training(spec, backbone, resources, out, module, callback)
        else:
            run = RunDirectory(str(out))
            logger.info(f"{run.location} is finished already")
            if distributed.is_main_process and not run.has_stored_report():
                with run.acquire_lock():
                    report(run.path)
                    run.upload_changes()
        if distributed.is_main_process:
            log_run_summary(run)
    return run.path


def _train_in_workers(arguments: TrainArguments, config: TrainConfig, custom: CustomObjects) -> Path:
    """Call `train` again in one process for each device."""
    run = RunDirectory(arguments.out or create_run_directory(config))
    options = config.to_options(include={*arguments.options, "device"})
    options |= {"recipe": arguments.recipe and str(arguments.recipe), "out": run.location}
    try:
        launch_workers(options, config.system.devices, custom)
    finally:
        if not arguments.out and not any(run.path.iterdir()):
            run.path.rmdir()
    return run.path


def _open_training_dataset(
    arguments: TrainArguments, config: TrainConfig, distributed: DistributedContext, module: nn.Module | None
) -> PreparedDataset | None:
    """Return the prepared data, locked against removal, or None if `arguments.out` is a complete run."""
    if saved_spec := arguments.saved_spec:
        run, world_size = RunDirectory(str(arguments.out)), distributed.world_size
        dataset = distributed.run_with_rank_pool(
            partial(open_resumed_dataset, run, saved_spec, arguments, config, world_size, module)
        )
    else:
        dataset = distributed.run_with_rank_pool(partial(open_config_dataset, config))
    if dataset is None:
        return None
    data_hash = dataset.manifest.identity
    dataset = find_dataset(data_hash, dataset.location) or open_config_dataset(config, saved_spec)  # on another node
    if distributed.all_reduce_max(dataset.manifest.identity != data_hash)[0]:
        raise UsageError(f"{config.dataset.data_name} differs between the nodes: put it on a shared file system")
    acquire_shared_lock(dataset)
    return dataset


def _run_training(
    spec: RunSpec,
    backbone: nn.Module,
    resources: Resources,
    out: str | Path | None,
    module: nn.Module | None,
    callback: MetricsCallback | None,
) -> RunDirectory:
    distributed = resources.distributed
    trainer = build_trainer(spec, backbone, resources)  # validates the run before anything is written
    with ExitStack() as stack:
        run, checkpoint = distributed.run_on_main_process(partial(_open_run_directory, trainer, out, stack))
        if checkpoint:
            with suggest_batch_size_on_oom(trainer):
                trainer.load_state_dict(checkpoint)
        log_run_start(trainer, run)
        trainer.cache_teacher_features()
        metrics_logger = MetricsLogger(
            run, spec.config, trainer.completed_step_count, callback, distributed.is_main_process
        )
        with metrics_logger, enable_cpu_time_slicing(resources.device, distributed.world_size):
            with suggest_batch_size_on_oom(trainer):
                check_peak_memory(trainer)
                if spec.task and not checkpoint:
                    initialize_head(trainer, run)
                trainer.train(run, metrics_logger)
            backbone.cpu()
            del trainer, checkpoint
            if resources.device.type == "cuda":
                gc.collect()  # traced networks have reference cycles, which would keep their GPU memory
            if scores := finalize_run(run.path, module, spec, resources.custom, distributed):
                metrics_logger.log_to_trackers(scores)
        if distributed.is_main_process:
            run.upload_changes()  # after TensorBoard has written its last events
    return run


def _open_run_directory(
    trainer: Trainer, out: str | Path | None, stack: ExitStack
) -> tuple[RunDirectory, dict[str, Any] | None]:
    """Lock the run directory until `stack` closes, and write its spec. Returns it with its latest checkpoint."""
    run = RunDirectory(out or create_run_directory(trainer.config))
    environment = hardware.describe_environment(trainer.device) | {"execution": trainer.describe_execution()}
    stack.enter_context(run.acquire_lock())
    run.save_spec(trainer.spec.model_copy(update={"environment": environment}))
    if not run.initial_weights_path.exists():
        save_weights(run.initial_weights_path, merge_adapters(trainer.backbone))
    checkpoint = load_checkpoint(run)
    run.truncate_metrics(checkpoint["step"] if checkpoint else 0)
    run.upload_changes()
    return run, checkpoint

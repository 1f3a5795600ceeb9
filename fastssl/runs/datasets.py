"""Opens the prepared data that options name, or that a run trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastssl.config.model_names import is_run_path
from fastssl.config.schema import DataConfig
from fastssl.config.train_config import TrainConfig
from fastssl.runs.model_loader import read_model_input
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl_pipelines.decoding.bands import expand_band_selection
from fastssl_pipelines.preparation.inherited_splits import SplitHistory
from fastssl_pipelines.preparation.prepare import find_dataset, open_dataset, prepare_sample, resolve_source_name
from fastssl_pipelines.preparation.spec import NO_INPUT_SPEC, ModelInputSpec
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from fastssl_pipelines.sources.registry import list_sources
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import is_run_directory
from fastssl_pipelines.utils.terminal import logger


class DatasetSplits(NamedTuple):
    dataset: PreparedDataset
    splits: Splits


def split_dataset(dataset: PreparedDataset, config: DataConfig) -> Splits:
    return Splits.from_dataset(dataset, config.validation, config.classes)


def _load_init_spec(init: str | None) -> RunSpec | None:
    """Return the spec of the run that --init names, by its directory or by its weights file."""
    path = get_local_path(init or "")
    run = RunDirectory(path if path.is_dir() else path.parent)
    return run.load_spec() if init and path in (run.path, run.weights_path) and is_run_directory(run.path) else None


def adapt_input_spec(input_spec: ModelInputSpec, options: ReadOptions) -> ModelInputSpec:
    """Remove a model's bands and intensity range from `input_spec` if `options` select other bands."""
    model_bands = input_spec.read_options.bands
    bands = options.with_defaults(input_spec.read_options).remove_resets().bands
    if (bands and tuple(expand_band_selection(bands, sorted(map(int, model_bands or ()))))) == model_bands:
        return input_spec
    return ModelInputSpec(input_spec.read_options._replace(bands=None))


def _resolve_paths(data: Any) -> set[Path]:
    return {Path(source).expanduser().resolve() for source in list_sources(data) if isinstance(source, str | Path)}


def _find_split_history(spec: RunSpec | None, data: Any, uses_validation: bool) -> SplitHistory | str:
    """Return the splits of the run `spec`, or "". Its data is prepared again only if `data` shares a source with it."""
    if spec is None:
        return ""
    config, dataset = spec.config.dataset, find_dataset(spec.data_hash, spec.data_directory)
    if not dataset and _resolve_paths(config.data) & _resolve_paths(data):
        try:
            dataset = open_run_dataset(spec)
        except UsageError:
            logger.warning(f"{spec.data_directory} is missing, so images that the run trained on may now be held out")
    if not dataset:
        return ""
    has_validation = uses_validation and config.validation
    return SplitHistory(dataset, split_dataset(dataset, config).evaluation.indices if has_validation else np.arange(0))


def open_training_dataset(config: DataConfig, size: int | None, init: str | None) -> PreparedDataset:
    """If `init` is a run, its --bands, --axes, --tile, intensity range and splits carry over."""
    input_spec = adapt_input_spec(read_model_input(init)[0], config.read_options)
    history = _find_split_history(_load_init_spec(init), config.data, bool(config.validation))
    dataset = open_dataset(config.data, size, config.read_options, input_spec, history)
    actual, expected = dataset.manifest.levels, input_spec.intensity_range
    if actual and expected and actual != expected:
        logger.warning(f"{config.data_name} is scaled from {actual}, and {init} trained on images from {expected}")
    return dataset


def open_config_dataset(config: TrainConfig, resumed_spec: RunSpec | None = None) -> PreparedDataset:
    """Open the data that `config` names. To resume a run, it is read as that run's data was."""
    if resumed_spec is None:
        return open_training_dataset(config.dataset, config.views.size, config.model.init)
    options = config.dataset.read_options
    input_spec = adapt_input_spec(resumed_spec.input_spec, options)
    return open_dataset(config.dataset.data, config.views.size, options, input_spec, resumed_spec.inherited_splits)


def open_config_sample(config: TrainConfig, temporary_directory: Path, min_image_count: int) -> PreparedDataset:
    """Like `open_config_dataset`, but of a large source that is not prepared yet, only a sample may be prepared."""
    if config.dataset.classes is not None:  # a sample may lack them
        return open_config_dataset(config)
    options = config.dataset.read_options
    input_spec = adapt_input_spec(read_model_input(config.model.init)[0], options)
    sample = prepare_sample(config.dataset.data, config.views.size, options, input_spec, temporary_directory)
    if sample and sample.manifest.splits["train"].images >= min_image_count:
        return sample
    return open_config_dataset(config)


def make_paths_absolute(config: TrainConfig) -> TrainConfig:
    """Return `config` as a run records it, so that the run finds its sources from any working directory."""
    sources = list(map(resolve_source_name, config.dataset.sources))
    return config.replace(data=sources, **config.dataset.read_options._asdict())


def open_run_dataset(spec: RunSpec) -> PreparedDataset:
    """Find the run's prepared data, or else prepare it again if its sources still have the same images."""
    if dataset := find_dataset(spec.data_hash, spec.data_directory):
        return dataset
    message = f"the data that this run trained on is no longer in {spec.data_directory}"
    try:
        dataset = open_config_dataset(spec.config, spec)
    except UsageError as error:
        raise UsageError(f"{message}, and {error}") from error
    if dataset.manifest.identity != spec.data_hash:
        source = spec.config.dataset.data_name
        raise UsageError(f"{message}, and {source} has changed since: pass the original images as --data")
    return dataset


def open_run_splits(spec: RunSpec) -> DatasetSplits:
    dataset = open_run_dataset(spec)
    return DatasetSplits(dataset, split_dataset(dataset, spec.config.dataset))


def open_evaluation_splits(
    models: Sequence[str | Path], data: Any, read_options: ReadOptions, size: int | None
) -> DatasetSplits:
    """Open `data`, or if it is None, the images that the runs among `models` trained on."""
    specs = [RunDirectory(model).load_spec() for model in models if is_run_path(model)]
    if data is not None:
        input_specs = [input_spec for input_spec, channel_count in map(read_model_input, models) if channel_count]
        if len({input_spec.read_options.bands for input_spec in input_specs}) > 1:
            raise UsageError("these runs trained on different --bands: evaluate them one at a time")
        size = max([size or 0, *(spec.image_size for spec in specs)]) or None
        # Models are compared on the same pixels, so the first run's intensity range and splits apply to all.
        history = _find_split_history(specs[0] if specs else None, data, uses_validation=False)
        dataset = open_dataset(data, size, read_options, next(iter(input_specs), NO_INPUT_SPEC), history)
        return DatasetSplits(dataset, Splits.from_dataset(dataset, 0))
    if read_options != DEFAULT_READ_OPTIONS:
        raise UsageError("--labels, --groups, --masks, --include and --exclude apply to --data: pass that too")
    if not specs:
        raise UsageError(f"{models[0]} is not a run: if it is a pretrained model, pass its images as --data")
    if len({(spec.data_hash, spec.config.dataset.validation, spec.config.dataset.classes) for spec in specs}) > 1:
        raise UsageError("these runs trained on different images: pass the images to compare them on as --data")
    return open_run_splits(specs[0])

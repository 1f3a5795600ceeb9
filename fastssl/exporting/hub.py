"""Export in the Hugging Face Hub's layout, which timm loads with `local-dir:` or `hf-hub:`."""

import json
from pathlib import Path
from typing import Any

from fastssl.config.model_names import is_run_path
from fastssl.exporting.usage_code import accepts_pil_images, describe_preprocessing, generate_usage_code
from fastssl.inference.encoders import Encoder
from fastssl.inference.preprocessing import Resizing
from fastssl.models import weights
from fastssl.models.convnets import CONVNETS
from fastssl.runs.model_loader import open_model
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl.runs.scores import describe_scored_images
from fastssl.runtime.lazy_imports import hub, timm
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import make_provenance_tag

FILE_NAMES = ("model.safetensors", "config.json", "README.md")
PROVENANCE_TAG = make_provenance_tag("export")
RUN_RESIZING = Resizing(1.0, "squash", "bilinear")
ARCHITECTURE_KEYS = ("architecture", "first_conv", "classifier", "fixed_input_size", "input_size")
INIT_DESCRIPTIONS = {None: "Random", "pretrained": "Pretrained weights"}


def _describe_run(run: RunDirectory) -> tuple[str, dict[str, str]]:
    """Return the card's summary and table rows. Both omit paths and class names, since the card may be published."""
    spec = run.load_spec()
    objectives, init = spec.config.objective.titles, spec.config.model.init
    objectives += [f"distillation from {Path(teacher.name).name}" for teacher in spec.teachers]
    rows = {
        "Initial weights": INIT_DESCRIPTIONS.get(init, "From a checkpoint or a previous run"),
        "Training": f"{spec.step_count:,} steps at batch size {spec.config.schedule.batch_size:,}",
    }
    if not run.is_finished:
        rows["Training"] += ", not finished"
    scores = json.loads(run.scores_path.read_text()) if run.scores_path.exists() else {}
    if "images" in scores:
        for key, title in {"knn": "kNN accuracy", "linear": "Linear accuracy"}.items():
            rows[title] = f"{scores[key]:.1f}% on the pretraining data set: {describe_scored_images(scores)}"
    license_note = " The licences of its source models apply." if init or spec.teachers else ""
    return f"Trained with fastssl by {' and '.join(objectives)}.{license_note}", rows


def generate_model_card(
    model: str | Path, encoder: Encoder, directory: Path, architecture: str, license_name: str | None = None
) -> str:
    title, size = directory.resolve().name, encoder.preprocessing.size
    library = "transformers" if encoder.spec.is_transformers_model else "timm"
    summary, run_rows, tags = f"Exported from {Path(model).name}.", dict[str, str](), [library, "fastssl"]
    if is_run_path(model):
        summary, run_rows = _describe_run(RunDirectory(model))
        tags.append("self-supervised")
    rows = {
        "Architecture": f"`{architecture}`",
        "Parameters": f"{sum(parameter.numel() for parameter in encoder.backbone.parameters()):,}",
        "Input shape": f"{len(encoder.preprocessing.mean)} x {size} x {size}",
    } | run_rows
    header = hub.ModelCardData(
        library_name=library, pipeline_tag="image-feature-extraction", tags=tags, license=license_name
    )
    usage = generate_usage_code(encoder, Path(title), is_hub=True)
    image = 'image.convert("RGB")' if accepts_pil_images(encoder) else "array"
    paragraphs = [
        f"---\n{header}\n---\n<!-- {PROVENANCE_TAG} -->",
        f"# {title}",
        f"An image backbone without a classification head. {summary}",
        f"```python\n{usage}\nfeatures = model(preprocess({image})[None])\n```",
        f"To load it from the Hub, use the name `{'hf-hub:' if library == 'timm' else ''}OWNER/NAME`.",
        "| | |\n|---|---|\n" + "".join(f"| {name} | {value} |\n" for name, value in rows.items()),
    ]
    return "\n\n".join(paragraphs)


def write_hub_directory(model: str | Path, encoder: Encoder, directory: Path) -> str:
    """Write the weights, timm's config and a model card. Return Python source that loads them."""
    spec, preprocessing = encoder.spec, encoder.preprocessing
    backbone: Any = encoder.backbone
    if spec.small_stem:
        raise UsageError("timm cannot build a ResNet's small stem: export a .pt file, or train with --stem stock")
    if spec.is_custom_module or spec.name in CONVNETS:
        raise UsageError(f"{spec.name} is not a timm model, so timm cannot load its directory: export a .pt file")
    # The other keys describe timm's pretrained weights, which a run or a checkpoint file has replaced.
    keys = ARCHITECTURE_KEYS if is_run_path(model) or open_model(model).path else (*ARCHITECTURE_KEYS, "license")
    timm_config = {key: value for key, value in backbone.pretrained_cfg.items() if key in keys}
    input_size = (len(preprocessing.mean), preprocessing.size, preprocessing.size)
    timm_config |= {"mean": preprocessing.mean, "std": preprocessing.std, "input_size": input_size}
    resizing = preprocessing.resizing or RUN_RESIZING
    if resizing.crop_mode == "center":  # "squash" is identical for square images, and does not crop the others
        resizing = resizing._replace(crop_mode="squash")
    backbone.pretrained_cfg = timm_config | resizing._asdict()
    weights_path, config_path, card_path = (directory / name for name in FILE_NAMES)
    with atomic_write(config_path) as temporary_path:
        metadata = {"origin": PROVENANCE_TAG, "preprocessing": describe_preprocessing(encoder)}
        timm.models._hub.save_config_for_hf(backbone, str(temporary_path), metadata, dict(spec.timm_arguments))
        weights.save_weights(weights_path, backbone, {"origin": PROVENANCE_TAG, "format": "pt"})
    card = generate_model_card(model, encoder, directory, timm_config["architecture"], timm_config.get("license"))
    write_text_atomically(card_path, card)
    return generate_usage_code(encoder, directory, is_hub=True)

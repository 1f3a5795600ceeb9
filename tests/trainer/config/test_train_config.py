import random
from pathlib import Path

import pytest
import tomli_w

from fastssl import UsageError
from fastssl.config import recipes
from fastssl.config.domains import DOMAINS
from fastssl.config.methods import METHODS
from fastssl.config.recipes import load_recipe, override_config
from fastssl.config.train_config import OPTION_FIELDS
from fastssl.engine.schedule import Schedule
from fastssl.objectives.objective import estimate_forward_pass_cost


@pytest.mark.parametrize("recipe", recipes.RECIPE_NAMES)
@pytest.mark.parametrize("method", METHODS)
def test_each_recipe_resolves_and_survives_being_saved(recipe, method):
    config = load_recipe(recipe, method=method, teacher=["dinov2"] * METHODS[method].needs_teacher).resolve_defaults(32)
    Path("saved.toml").write_text(tomli_w.dumps(config.to_options(exclude_none=True)))
    assert load_recipe("saved.toml").resolve_defaults(32) == config


def test_defaults_follow_the_method_and_the_data():
    byol, simclr, large = (
        load_recipe("byol", method=method).resolve_defaults(image_size)
        for method, image_size in [("byol", 32), ("simclr", 32), ("byol", 256)]
    )
    assert (byol.views.blur, byol.optimizer.lr, byol.objective.hidden, byol.views.solarise) == (0, 1, 4096, 0.2)
    assert (
        simclr.views.blur,
        simclr.optimizer.lr,
        simclr.objective.hidden,
        simclr.views.solarise,
        simclr.views.blur_radius,
    ) == (0.5, 0.4, 2048, 0, 1)
    assert (large.views.size, large.views.blur, large.views.blur_radius) == (224, 0.5, 11)
    assert [load_recipe("mt-paper", data=data).model.backbone for data in ("cifar10", "shapes")] == [
        "resnet18",
        "resnet50",
    ]


def test_flags_override_derived_recipe_values():
    assert load_recipe("fast", branches=2).objective.target_decays == pytest.approx(
        [1 - 0.01 * 2**0.5, 1 - 0.01 / 2**0.5]
    )
    assert load_recipe(decays=[0.9, 0.95]).objective.branches == 2
    assert Schedule(load_recipe("cpu", epochs=3).resolve_defaults(32), 1280).step_count == 15


@pytest.mark.parametrize(
    ("options", "cost"), [({}, 8), ({"branches": 3}, 24), ({"branches": 3, "pairing": "rotate", "geo": "affine"}, 19)]
)
def test_a_budget_buys_equal_compute(options, cost):
    assert Schedule(
        load_recipe("byol", **options, budget=cost * 0.256).resolve_defaults(32), 50_000
    ).step_count == pytest.approx(1000, abs=1)


@pytest.mark.parametrize("recipe", recipes.RECIPE_NAMES)
@pytest.mark.parametrize("domain", DOMAINS)
def test_a_domain_overrides_the_recipe_and_flags_override_it(recipe, domain):
    config = load_recipe(recipe, domain=domain, flip=0.25)
    assert config.to_options() == load_recipe(recipe).to_options() | DOMAINS[domain] | {"domain": domain, "flip": 0.25}
    assert config.views.is_upright == (domain in ("photo", "scan"))
    assert override_config(config, None, {"domain": domain}) == config


def test_a_recipe_overrides_the_domain_that_it_names():
    Path("mine.toml").write_text("domain = 'microscopy'\ngrey = 0.5")
    assert (load_recipe("mine.toml").views.grey, load_recipe("mine.toml").views.min_area) == (0.5, 0.3)
    assert load_recipe("mine.toml", domain="photo") == load_recipe(domain="photo", grey=0.5, recipe="byol")
    with pytest.raises(UsageError, match="--domain cannot be 'space': choose one of photo, overhead"):
        load_recipe(domain="space")


def test_local_crops_cost_by_their_area():
    assert (
        estimate_forward_pass_cost(load_recipe("byol", method="dino", local_crops=4, local_scale=0.5)) == 8 + 3 * 4 / 4
    )


def test_the_schedule():
    schedule = Schedule(load_recipe("byol", batch_size=512).resolve_defaults(32), 50_000)
    assert (schedule.step_count, schedule.warmup_step_count) == (200 * 97, 970)
    assert [schedule.get_lr(step) for step in (0, 969, (970 + 19_400) // 2, 19_399)] == pytest.approx(
        [2 / 970, 2, 1, 0], abs=1e-6
    )
    assert Schedule(load_recipe("byol").resolve_defaults(32), 1000).step_count == 5000
    short = Schedule(load_recipe("byol", max_steps=4, scales=[0.5, 1]).resolve_defaults(32), 50_000)
    assert [short.get_view_size(step) for step in range(4)] == [16, 16, 32, 32] and short.get_lr(0) == 1


def test_bands_may_be_one_word_or_number():
    assert (load_recipe(bands="4 1-2").dataset.bands, load_recipe(bands=2).dataset.bands) == ((4, 1, 2), (2,))


def test_a_recipe_as_windows_saves_it():
    Path("mine.toml").write_bytes(b"\xef\xbb\xbfbatch-size = 64\r\ngeo = 'affine'\r\n")
    assert (load_recipe("mine.toml").schedule.batch_size, load_recipe("mine.toml").geometry.geo) == (64, "affine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "epoch in recipe.*did you mean epochs"),
        ("[simclr]\nlrr = 1", "lrr"),
        ("[byoll]\nlr = 1", "byoll"),
        ("lr = -1", "lr in recipe"),
        ("lr =", "not TOML"),
        ("", "sets no option"),
    ],
)
def test_an_invalid_recipe_is_named(text, message):
    Path("mine.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe("mine.toml")


def test_any_recipe_gives_its_own_values_or_a_clear_error():
    rng, accepted = random.Random(0), 0
    values = [
        0,
        1,
        3,
        -1,
        0.5,
        10**12,
        float("nan"),
        True,
        "",
        "auto",
        "byol",
        [],
        [0.5],
        [0.1] * 4,
        [[]],
        {},
        {"lr": 1},
    ]
    for _ in range(1500):
        recipe = {rng.choice(list(OPTION_FIELDS)): rng.choice(values) for _ in range(rng.randint(1, 2))}
        Path("mine.toml").write_text(tomli_w.dumps(recipe))
        try:
            config = load_recipe("mine.toml")
        except UsageError as error:
            assert "\n" not in str(error)
            continue
        accepted += 1
        for key, value in recipe.items():
            if key in ("teacher", "bands") and not isinstance(value, list):
                value = [value]  # one needs no list
            if key in ("groups", "mask_ignore"):
                value = str(value)  # a directory depth or a mask value is stored as text
            assert config.get_option(key) == (tuple(value) if isinstance(value, list) else value)
    assert accepted > 50


@pytest.mark.parametrize(
    ("flags", "method", "views"),
    [
        ({}, "simclr", 4),
        ({"geo": "affine"}, "simclr", 4),
        ({"branches": 3, "geo": "affine"}, "byol", 4),
        ({"branches": 1}, "byol", 2),
        ({"tau": 0.95}, "byol", 4),
        ({"loss": "cosine"}, "byol", 4),
        ({"method": "vicreg"}, "vicreg", 2),
        ({"teacher": "dinov2"}, "none", 2),
    ],
)
def test_options_of_another_method_override_the_cpu_recipes_method(flags, method, views):
    Path("mine.toml").write_text('base = "cpu"')
    for recipe in ("cpu", "mine.toml"):
        config = load_recipe(recipe, **flags)
        assert (config.objective.method, config.objective.view_count) == (method, views)
        assert override_config(config, recipe, flags) == config

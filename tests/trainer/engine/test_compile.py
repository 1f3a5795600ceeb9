import pytest
import torch

import fastssl
from fastssl.engine import execution
from fastssl.runtime import hardware
from support.helpers import run_steps


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"branches": 3, "pairing": "rotate", "geo": "homography", "loss": "contrastive"},
        {"method": "simclr"},
        {"method": "lejepa"},
        {"method": "dino", "branches": 2, "local_crops": 2, "prototypes": 24, "precision": "bf16"},
        {"method": "vicreg", "geo": "affine", "lr": 0.01},
        {"fold_targets": True, "experimental": ["copies"], "precision": "bf16"},
        {"backbone": "test_vit", "size": 32, "grad_checkpointing": True},
    ],
    ids=str,
)
def test_stages_trace_whole_and_never_recompile(make_trainer, options):
    compiled, plain = make_trainer(**options), make_trainer(**options)
    compiled.objective.compile_modules("aot_eager", fullgraph=True)
    losses = run_steps(compiled, 0, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses += run_steps(compiled, 1, 4)
    assert losses == pytest.approx(run_steps(plain, 0, 4), rel=1e-3)


@pytest.mark.slow
def test_inductor_trains_as_eager_does(make_trainer, device):
    options = {"branches": 3, "geo": "affine", "optimiser": "sgd", "lr": 1e-3}
    compiled, plain = (make_trainer(device, compile=mode, **options) for mode in ("on", "off"))
    losses = run_steps(compiled, 0, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses += run_steps(compiled, 1, 6)
    assert compiled.is_compiled and not plain.is_compiled
    assert losses == pytest.approx(run_steps(plain, 0, 6), rel=1e-3)
    for actual, expected in zip(compiled.backbone.buffers(), plain.backbone.buffers(), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_without_a_compiler_training_runs_uncompiled(make_trainer, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    trainer = make_trainer(compile="on")
    assert len(run_steps(trainer, 0, 1)) == 1 and not trainer.is_compiled and not hardware.has_compiler()
    assert "runs uncompiled" in capsys.readouterr().err


@pytest.mark.slow
def test_the_fast_parts_compile_inside_another_loop(device):
    model = torch.nn.Linear(2, 2).to(device)
    augment, ema = fastssl.Augment(8, 2, "affine"), fastssl.MultiTargetEMA(model, (0.5,))

    def step(batch, seed):
        out = augment(batch, seed)
        ema.update()
        return out.views + 1, out.params, fastssl.warp(out.warped, "homography", seed)[0]

    batch = torch.randint(256, (3, 12, 12, 3), dtype=torch.uint8, device=device)
    compiled = torch.compile(step, fullgraph=True)
    model.bias.data += 1
    results = compiled(batch, 7)
    torch.testing.assert_close(ema.targets[0].bias, model.bias - 0.5)
    torch.testing.assert_close(results, step(batch, 7))
    assert not torch.equal(compiled(batch, None)[0], compiled(batch, None)[0])


@pytest.mark.slow
def test_training_continues_uncompiled_if_the_compiler_fails(make_trainer, monkeypatch):
    errors, options = [], {"optimiser": "sgd", "lr": 1e-3}
    monkeypatch.setattr(execution, "_log_compile_error", errors.append)
    with torch._inductor.config.patch({"cpp.cxx": ("false",), "force_disable_caches": True}):
        losses = run_steps(make_trainer(compile="on", **options), 0, 3)
    assert errors and losses == pytest.approx(run_steps(make_trainer(compile="off", **options), 0, 3), rel=1e-3)

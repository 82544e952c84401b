"""Mixed precision under wrappers, Lightning, Fabric and Accelerate, beside torch.optim."""

from functools import partial

import accelerate
import lightning
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision as FabricPrecision
from lightning.pytorch.plugins.precision import MixedPrecision
from support import constant_param, loss_of, relative_error, same_bits, small_model

import optim8

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_grad_scaler_steps_a_wrapper_that_forwards_attributes(device):
    wrapper = Forwarding(optim8.SGD([param := constant_param()], lr=1e-3))
    scaler = torch.amp.GradScaler(device)
    for grad in (torch.inf, 1):
        wrapper.zero_grad()
        scaler.scale(param.sum() * grad).backward()
        scaler.step(wrapper)
        scaler.update()
    torch.testing.assert_close(param, torch.full_like(param, -1e-3))


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_constructor_decides_who_unscales(fused):
    optimizer = optim8.SGD(params := [constant_param()], fused=fused)
    optimizer.load_state_dict(optim8.SGD(params, fused=not fused).state_dict())
    assert optimizer._step_supports_amp_scaling == fused


class Module(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.model, self.make_optimizer, self.norms = small_model(), make_optimizer, []

    def training_step(self, _batch):
        return loss_of(self.model)

    def on_before_optimizer_step(self, _optimizer):
        grads = [each.grad for each in self.parameters() if each.grad is not None]
        self.norms.append(torch.nn.utils.get_total_norm(grads).item())

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def scaler_for(precision):
    """Lightning makes one only on a GPU. This one grows, so a resumed run needs its state."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3)
    return scaler if precision == "16-mixed" else None


def fitted(make_optimizer, precision, checkpoint=None, max_epochs=1, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=MixedPrecision(precision, "cpu", scaler_for(precision)),
        max_epochs=max_epochs,
        barebones=True,
        **options,
    )
    batches = torch.utils.data.DataLoader(range(4))
    trainer.fit(module := Module(make_optimizer), batches, ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("clip", [None, 0.01])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning_sees_unscaled_gradients_and_clips_them(precision, clip):
    ours, theirs = (
        fitted(kind, precision, gradient_clip_val=clip)
        for kind in (optim8.SGD8bit, torch.optim.SGD)
    )
    assert 0.1 < ours.norms[0] < 100
    assert ours.norms == pytest.approx(theirs.norms, rel=0.01)
    start = small_model().parameters()
    assert relative_error(ours.parameters(), list(theirs.parameters()), start) < 0.02


def in_lightning(kind, precision, epochs, path, resume=False):
    checkpoint = path if resume else None
    module = fitted(kind, precision, checkpoint, epochs, gradient_clip_val=0.01)
    module.trainer.save_checkpoint(path)
    return list(module.parameters())


def in_fabric(kind, precision, epochs, path, resume=False):
    plugin = FabricPrecision(precision, "cpu", scaler_for(precision))
    fabric = lightning.Fabric(accelerator="cpu", plugins=plugin)
    model, optimizer = fabric.setup(model := small_model(), kind(model.parameters()))
    state = {"model": model, "optimizer": optimizer, "precision": plugin}
    if resume:
        fabric.load(path, state)
    for _ in range(4 * (epochs - resume)):
        fabric.backward(loss_of(model))
        fabric.clip_gradients(model, optimizer, max_norm=0.01)
        optimizer.step()
        optimizer.zero_grad()
    fabric.save(path, state)
    return list(model.parameters())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("run", [in_lightning, in_fabric])
def test_a_clipped_run_follows_torch_and_resumes(run, precision, tmp_path):
    # So large an eps makes the steps depend on the gradients' scale, and so on the clipping.
    ours, theirs = (partial(kind, eps=1e-3) for kind in (optim8.AdamW8bit, torch.optim.AdamW))
    path, start = tmp_path / "last.ckpt", list(small_model().parameters())
    unbroken, expected = (run(kind, precision, 2, path) for kind in (ours, theirs))
    assert relative_error(unbroken, expected, start) < 0.02
    run(ours, precision, 1, path)
    assert same_bits(run(ours, precision, 2, path, resume=True), unbroken)
    run(theirs, precision, 1, path)
    assert relative_error(run(ours, precision, 2, path, resume=True), expected, start) < 0.02


@pytest.mark.parametrize(
    ("precision", "batches", "cause"), [("16-mixed", 1, "GradScaler"), ("bf16-mixed", 4, "accumul")]
)
def test_a_trainer_that_misuses_stepping_in_backward_is_stopped(precision, batches, cause):
    def in_backward(params):
        optim8.step_in_backward(optimizer := optim8.AdamW8bit(params))
        return optimizer

    with pytest.raises(RuntimeError, match=cause):
        fitted(in_backward, precision, accumulate_grad_batches=batches)


def test_accelerate_sees_an_overflow_and_the_schedule_waits():
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes one only on a GPU
    try:
        optimizer = optim8.AdamW8bit([param := constant_param()], weight_decay=0)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer, schedule = accelerator.prepare(optimizer, schedule)
        seen = []
        for grad in (1, torch.inf, 1):
            optimizer.zero_grad()
            accelerator.backward(param.sum() * grad)
            optimizer.step()
            schedule.step()
            seen.append((optimizer.step_was_skipped, *schedule.get_last_lr()))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert seen == [(False, 5e-4), (True, 5e-4), (False, 2.5e-4)]
    torch.testing.assert_close(param, torch.full_like(param, -1.5e-3), rtol=1 / 127, atol=0)

"""Mixed precision under wrappers, Lightning and Accelerate, beside torch.optim."""

import accelerate
import lightning
import pytest
import torch
from lightning.pytorch.plugins.precision import MixedPrecision
from support import constant_param, loss_of, relative_error, small_model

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


def fitted(make_optimizer, precision, **options):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024) if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=MixedPrecision(precision, "cpu", scaler),
        max_epochs=1,
        barebones=True,
        **options,
    )
    trainer.fit(module := Module(make_optimizer), torch.utils.data.DataLoader(range(4)))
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

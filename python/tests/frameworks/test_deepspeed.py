"""DeepSpeed on two ranks, beside torch.optim.AdamW. One launch runs all the cases."""

import gc
import os
import warnings

import accelerate
import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from engines import (
    FIRST,
    OVER_A_TENSOR,
    OVER_THE_MODEL,
    SECOND,
    bytes_an_element,
    copies_of,
    error,
    groups_of,
    loss_of,
    network,
    on_ranks,
    refusal,
)
from snippets import run_snippet
from support import relative_error, same_bits

import optim8

SMALL_BUCKETS = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}


def zero(stage, **settings):
    return {"zero_optimization": {"stage": stage, **SMALL_BUCKETS, **settings}}


SHARDED = {
    "stage 1": zero(1),
    "stage 2": zero(2),
    "stage 3": zero(3, sub_group_size=5000),  # several buffers take turns in one group
    "offloaded": zero(2, offload_optimizer={"device": "cpu"}),
    "bf16": zero(1) | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
}
CONFIGS = SHARDED | {"stage 0": zero(0)}


def engine_of(config, kind, model=None, **options):
    model = model or network()
    settings = {
        "train_micro_batch_size_per_gpu": 24,
        "gradient_clipping": 0.5,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = kind(groups_of(model), lr=1e-3, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings | config)[0]


def train(engine, steps):
    """Returns the whole weights."""
    for step in steps:
        for group in engine.optimizer.param_groups:
            group["lr"] = 1e-3 / (1 + step / 4)
        engine.backward(loss_of(engine, step))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return copies_of(engine)


def saved_halfway(config, kind, folder):
    train(engine := engine_of(config, kind), FIRST)
    engine.save_checkpoint(folder)
    return train(engine, SECOND)


def resumed(config, folder):
    (engine := engine_of(config, optim8.AdamW8bit)).load_checkpoint(folder)
    return train(engine, SECOND), bytes_an_element(engine.basic_optimizer)


def compare(config, folder):
    results = {
        "torch": saved_halfway(config, torch.optim.AdamW, folder / "torch"),
        "32-bit": train(engine_of(config, optim8.AdamW32bit), [*FIRST, *SECOND]),
        "8-bit": saved_halfway(config, optim8.AdamW8bit, folder / "8-bit"),
    }
    results["resumed"], results["bytes"] = resumed(config, folder / "8-bit")
    results["from torch"], _ = resumed(config, folder / "torch")
    return results


def first_step_of(config, kind, **options):
    engine = engine_of(config, kind, **options)
    before = train(engine, ())
    message = refusal(train, engine, FIRST[:1])
    return message, same_bits(before, train(engine, ()))


def warnings_of_an_override():
    model, manager = network(), optim8.GlobalOptimManager.get_instance()
    manager.override_config(model[0].weight, "optim_bits", 32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(engine_of(zero(2), optim8.AdamW8bit, model), FIRST)
    manager.initialize()
    return [str(each.message) for each in caught if "override" in str(each.message)]


def moments_after_widening():
    """As the page advises for the tools that read exp_avg."""
    found = []
    for kind in (optim8.AdamW8bit, torch.optim.AdamW):
        train(engine := engine_of(zero(3), kind), FIRST)
        for group in engine.optimizer.param_groups:
            group["optim_bits"] = 32
        train(engine, SECOND[:1])
        weight = engine.module[0].weight
        found.append(deepspeed.utils.safe_get_full_optimizer_state(weight, "exp_avg"))
    return found


def first_step_on_nvme():
    """A real swapper compiles an extension and needs libaio, so only its flag is set."""
    sharded = engine_of(zero(3), optim8.AdamW8bit).optimizer
    sharded.swap_optimizer = True
    return refusal(sharded._optimizer_step, 0)


def in_trainer(optim, config, folder, checkpoint=None):
    """The whole weights before and after."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    start = copies_of(model)
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    # Without a GPU, Accelerate joins DeepSpeed's ranks only if it is given a backend.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert accelerate.PartialState(backend="gloo").num_processes == 2
    args = transformers.TrainingArguments(
        folder,
        accelerator_config={"use_configured_state": True},
        optim=optim,
        deepspeed=config | automatic,
        learning_rate=1e-3,
        weight_decay=0.5,
        max_steps=6,
        save_steps=3,
        disable_tqdm=True,
    )
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(256, (32, 16))]
    transformers.Trainer(model, args, train_dataset=examples).train(checkpoint)
    return start, copies_of(model)


def trainer_cases(folder):
    optim8.patch_transformers()
    start, expected = in_trainer("adamw_torch", zero(2), folder / "torch")
    _, unbroken = in_trainer("adamw_8bit", zero(2), folder)
    _, resumed = in_trainer("adamw_8bit", zero(2), folder, str(folder / "checkpoint-3"))
    offloaded = zero(2, offload_optimizer={"device": "cpu"})
    return {
        "error": relative_error(unbroken, expected, start),
        "resumes": same_bits(resumed, unbroken),
        "offloaded": refusal(in_trainer, "adamw_8bit", offloaded, folder),
    }


def snippet_result(folder):
    names = run_snippet("DeepSpeed", model=network(), batches=FIRST, loss_of=loss_of, folder=folder)
    return copies_of(names["engine"]), bytes_an_element(names["optimizer"])


def all_cases(folder):
    gc.freeze()  # each engine collects garbage several times, and would look at every module
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # It would otherwise compile collectives of its own, which takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    results = {name: compare(config, folder / name) for name, config in CONFIGS.items()}
    for name, config in CONFIGS.items():
        for cause, (kind, options) in (OVER_THE_MODEL | OVER_A_TENSOR).items():
            results[name][cause] = first_step_of(config, kind, **options)
    return results | {
        "elastic": first_step_of(zero(2, elastic_checkpoint=True), optim8.AdamW8bit),
        "override": warnings_of_an_override(),
        "widened": moments_after_widening(),
        "snippet": snippet_result(folder / "snippet"),
        "nvme": first_step_on_nvme(),
        "trainer": trainer_cases(folder / "trainer"),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, all_cases, tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("name", CONFIGS)
def test_it_follows_torch_with_8_bit_state(ranks, name):
    for results in (each[name] for each in ranks):
        assert error(results["32-bit"], results["torch"]) < (0.02 if name == "bf16" else 1e-4)
        assert error(results["8-bit"], results["torch"]) < 0.03
        assert results["bytes"] < 2.1


@pytest.mark.parametrize("name", CONFIGS)
def test_it_resumes_its_own_checkpoint_exactly_and_that_of_torch(ranks, name):
    for results in (each[name] for each in ranks):
        assert same_bits(results["resumed"], results["8-bit"])
        assert error(results["from torch"], results["torch"]) < 0.03


@pytest.mark.parametrize("cause", OVER_THE_MODEL | OVER_A_TENSOR)
@pytest.mark.parametrize("name", SHARDED)
def test_sums_are_refused_on_every_rank(ranks, name, cause):
    for message, is_unchanged in (each[name][cause] for each in ranks):
        assert message.startswith(cause)
        assert "DeepSpeed" in message
        assert is_unchanged


@pytest.mark.parametrize("cause", OVER_THE_MODEL | OVER_A_TENSOR)
def test_sums_are_taken_without_zero(ranks, cause):
    assert [each["stage 0"][cause] for each in ranks] == [(None, False)] * 2


def test_a_checkpoint_that_would_not_load_is_refused_at_the_first_step(ranks):
    for message, is_unchanged in (each["elastic"] for each in ranks):
        assert "elastic_checkpoint" in message
        assert is_unchanged


def test_8_bit_state_on_nvme_is_refused(ranks):
    assert all("NVMe" in each["nvme"] for each in ranks)


def test_trainer_chooses_it_by_name_and_resumes(ranks):
    for results in (each["trainer"] for each in ranks):
        assert 1e-4 < results["error"] < 0.03
        assert results["resumes"]


def test_trainer_does_not_let_accelerate_replace_it(ranks):
    assert all("zero_force_ds_cpu_optimizer" in each["trainer"]["offloaded"] for each in ranks)


def test_an_override_that_finds_no_parameter_is_warned_of_once(ranks):
    for (message,) in (each["override"] for each in ranks):
        assert "DeepSpeed" in message


def test_its_tools_read_state_that_was_widened(ranks):
    ours, theirs = ranks[0]["widened"]
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_the_snippet(ranks):
    (weights, size), (others, _) = (each["snippet"] for each in ranks)
    assert same_bits(weights, others)
    assert not same_bits(weights, copies_of(network()))
    assert size < 2.1

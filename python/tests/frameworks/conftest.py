import pytest
import transformers
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch, tmp_path):
    """The frameworks keep global state, and write into the current folder."""
    name = "get_optimizer_cls_and_kwargs"
    monkeypatch.setattr(transformers.Trainer, name, vars(transformers.Trainer)[name])
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)

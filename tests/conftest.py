import gc
import os

os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles the source again
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process that has asked CUDA itself cannot fork ranks

import pytest
import torch

from layers.trust import trusted

from helpers import write_workspace


@pytest.fixture(autouse=True)
def workspace(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in a folder of its own, with a tiny config.yaml and data for every objective."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINLET_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    write_workspace(tmp_path)
    torch.manual_seed(0)
    trusted.clear()
    return tmp_path


@pytest.fixture
def val_may_be_train(monkeypatch):
    """For comparing the numbers of an evaluation with those of training, on the same rows."""
    for module in ("data.holdout", "data.examples"):
        monkeypatch.setattr(f"{module}.refuse_overlap", lambda *_: None)


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects, which each full collection would scan again


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))

import pytest

import sample

from helpers import OBJECTIVES, assert_same_run, call, metrics, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_matches_the_cpu(name):
    train("out_dir=base n_kv_head=1")
    train(f"{OBJECTIVES[name]} optimizer=sgd out_dir=cpu")
    train(f"{OBJECTIVES[name]} optimizer=sgd device=cuda compile=false")
    assert_same_run("cpu", "default", 1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        "dtype=bfloat16 compile=true arch=fast optimizer=muon",
        "dtype=float16",
        "dtype=pure_bfloat16",
        "strategy=zero3 offload=true",
    ],
)
def test_each_fast_path_learns_resumes_and_samples(settings):
    train(f"device=cuda {settings} max_iters=10")
    train("init_from=resume max_iters=20")
    call(sample, "device=cuda")
    assert metrics()[-1]["val/loss"] < metrics()[0]["val/loss"] - 1

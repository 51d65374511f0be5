import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from helpers import (
    OBJECTIVES,
    ROOT,
    assert_same_run,
    finish,
    metrics,
    python,
    spawn,
    steps,
    train,
    wait_for,
    weights,
    write_rows,
)
from ranks import on_ranks
from stock_models import save_family

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "hybrid", "zero3 offload=true activation_checkpointing=true"]
SGD = "optimizer=sgd learning_rate=0.1 max_iters=3"  # the weights then differ as the gradients do


def test_every_strategy_matches_one_process():
    models = {
        "tied": "max_iters=20 eval_interval=10 n_layer=4 layer_sharing=true layer_groups=2 grad_clip=0.5",
        "muon": "arch=fast optimizer=muon ngram_rows=101 learning_rate=1e-3 n_layer=3 n_hidden=23",  # split unevenly
    }
    models["muon"] += " key_shift=true gated_attention=true value_embedding=true ns_steps=4"
    models["muon"] += " max_iters=3 log_layers=true log_attention=true"
    jobs = {
        (name, f"{name}-{index}"): f"{models[name]} strategy={strategy}"
        for name in models
        for index, strategy in enumerate(STRATEGIES)
    }
    on_ranks(2, [f"{job} out_dir={run}" for (_, run), job in jobs.items()])
    for name, settings in models.items():
        train(f"{settings} out_dir={name}")
    for name, run in jobs:
        assert_same_run(name, run, 1e-4)
        for probe in ("grad_norm/layers.2", "update_norm/embed_ngrams", "weight_norm/lm_head"):
            assert metrics(run, probe) == pytest.approx(metrics(name, probe), rel=1e-3)
        largest = metrics(f"{name}-0", "max_attention_logit")  # one process would see only its last micro-batch
        assert metrics(run, "max_attention_logit") == pytest.approx(largest, rel=1e-3)
    assert len(largest) == 3


def test_sharded_weights_travel_in_bfloat16_and_are_kept_in_float32():
    models = {"gated": "arch=gated ngram=2", "gpt2": "arch=gpt2 bias=true", "sft": "objective=sft train=rows.jsonl"}
    models = {name: f"{job} max_iters=2 batch_size=1 eval_tokens=64" for name, job in models.items()}
    on_ranks(2, [f"{job} dtype=bfloat16 strategy=zero3 out_dir={name}-sharded" for name, job in models.items()])
    for name, job in models.items():
        train(f"{job} out_dir={name}")
        assert metrics(f"{name}-sharded", "val/loss") == pytest.approx(metrics(name, "val/loss"), abs=0.03)
        assert {weight.dtype for weight in weights(f"{name}-sharded").values()} == {torch.float32}


def test_each_objective_has_the_same_gradients_however_a_step_is_split():
    train("out_dir=base")
    save_family("gemma2")
    save_family("gpt2", "crossed", add_cross_attention=True)  # whose weights no text reaches, so none may decay
    cases = OBJECTIVES | {
        "family": OBJECTIVES["dpo"] + " init_from=hub lora_rank=2",
        "unreached": "init_from=crossed weight_decay=0.1",
        "lora": OBJECTIVES["grpo"] + " lora_rank=2 pissa=true",
        "experts": "objective=sft train=rows.jsonl n_expert=40 experts_per_token=1 aux_loss_coef=0.5",  # some stay idle
        "starved": "objective=dpo init_from=base train=rows.jsonl",  # one rank has no rows
    }
    jobs = []
    for name, settings in cases.items():
        rows = 1 if name == "starved" else 9
        train(f"{settings} {SGD} batch_size={rows} gradient_accumulation_steps=1 eval_iters=0 out_dir={name}")
        split = (
            f"{settings} {SGD} batch_size={min(3, rows)} gradient_accumulation_steps={max(1, rows // 3)} eval_iters=0"
        )
        train(f"{split} pack={name in ('pretrain', 'distill', 'unreached')} out_dir={name}-accumulated")
        jobs += [f"{split} strategy={strategy} out_dir={name}-{strategy}" for strategy in ("ddp", "zero3")]
    on_ranks(2, jobs)
    for name in cases:
        for way in ("accumulated", "ddp", "zero3"):
            assert_same_run(name, f"{name}-{way}", 1e-4)


def test_a_head_in_chunks_on_ranks_gives_the_gradients_of_a_whole_one():
    rows = [{"prompt": str(i), "chosen": "the cat sat " * 4, "rejected": "no " * (10 + i % 5)} for i in range(20)]
    write_rows("long.jsonl", rows)
    train("out_dir=base max_iters=1")
    cases = {
        "tied": "",
        "untied": "arch=fast ngram_rows=8 recall=2",
        "frozen": "init_from=base lora_rank=2",
        "weighted": OBJECTIVES["sft"] + " train=long.jsonl",
        "per-token": OBJECTIVES["dpo"] + " train=long.jsonl",
    }
    cases = {name: f"{job} {SGD} max_iters=2 gradient_accumulation_steps=4" for name, job in cases.items()}
    ways = ["ddp", "zero3"]
    jobs = [f"{job} strategy={way} out_dir={name}-{way}" for name, job in cases.items() for way in ways]
    jobs.append(f"{cases['tied']} strategy=zero2 dtype=bfloat16 out_dir=half")
    Path("chunked.py").write_text("import model\nmodel.CPU_CHUNK, model.CHUNK_ROWS = 1, 128\n")
    on_ranks(2, jobs, first="chunked.py")
    for name, job in cases.items():
        train(f"{job} out_dir={name}")
        for way in ways:
            assert_same_run(name, f"{name}-{way}", 1e-4)
    assert_same_run("tied", "half", 0.01)


def test_a_run_moves_between_strategies_and_rank_counts():
    train("out_dir=whole max_iters=15")
    train("max_iters=3")
    stages = {6: "zero3", 9: "zero1", 12: "zero2"}
    on_ranks(4, [f"init_from=resume max_iters={step} strategy={name}" for step, name in stages.items()])
    train("init_from=resume max_iters=15 strategy=ddp")
    assert_same_run("whole", "default", 1e-4)


def test_sharded_and_zero1_runs_resume_bit_for_bit():
    kinds = {
        "a": "strategy=zero3 dtype=float16 offload=true",
        "b": "strategy=zero1 optimizer=adafactor",
        "c": "strategy=zero2 optimizer=lion",
        "d": "strategy=zero3 optimizer=adagrad",
    }
    stages = [
        "{} dropout=0.1 out_dir={}-whole",
        "{} dropout=0.1 out_dir={} max_iters=3",
        "init_from=resume out_dir={1} max_iters=6",
    ]
    on_ranks(2, [stage.format(settings, name) for name, settings in kinds.items() for stage in stages])
    for name in kinds:
        assert_same_run(f"{name}-whole", name)


def test_eight_ranks_with_accumulation_two_and_a_cold_cache_match_one_process():
    cached = "tokenizer=char format=lines"  # one small plain text would need no cache
    on_ranks(8, [f"{cached} cache_dir=cold out_dir=eight"])
    train(cached)
    assert_same_run("default", "eight", 1e-4)
    assert len(list(Path("cold").rglob("*.tokens"))) == 1


def test_sharding_lowers_the_peak_memory_of_a_rank():
    big = "n_layer=8 n_embd=384 n_hidden=1024 block_size=8 batch_size=1 max_iters=2 eval_at_start=false eval_tokens=1"
    Path("growth.py").write_text(
        "import resource, train\n"
        "def measured(arguments, main=train.main):\n"
        "    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "    main(arguments)\n"
        "    print(f'growth={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before};')\n"
        "train.main = measured\n"
    )
    peaks = {}
    for strategy in ("ddp", "zero3"):
        output = on_ranks(2, [f"{big} strategy={strategy} out_dir={strategy}"], first="growth.py")
        peaks[strategy] = max(map(int, re.findall(r"growth=(\d+)", output)))
    assert peaks["zero3"] < 0.85 * peaks["ddp"]


def test_ranks_that_accumulate_make_no_second_copy_of_the_gradients():
    Path("peaks.py").write_text(
        "import itertools, torch, train\n"
        "def measured(*arguments, update=train.update):\n"
        "    with torch.profiler.profile(profile_memory=True) as profile:\n"
        "        norm = update(*arguments)\n"
        "    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())\n"
        "    print(f'peak={max(itertools.accumulate(event.nbytes() for event in events))};', flush=True)\n"
        "    return norm\n"
        "train.update = measured\n"
    )
    wide = "n_embd=256 n_hidden=512 block_size=4 batch_size=1 gradient_accumulation_steps=4 val_fraction=0"
    output = on_ranks(2, [f"{wide} max_iters=3"], first="peaks.py")
    size = sum(weight.nbytes for weight in weights().values())
    copies = sorted(int(peak) / size for peak in re.findall(r"peak=(\d+)", output))  # that a step adds, on each rank
    assert copies == pytest.approx([0, 0, 0, 0, 2, 2], abs=0.4)  # the first makes AdamW's two moments


def agents(settings, ranks, restarts=0):
    """Two torchrun agents on loopback, standing for two nodes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--nnodes=2 --nproc_per_node={ranks} --master_addr=127.0.0.1 --master_port={port}"
    if restarts:  # only this rendezvous can take a node back in
        flags += f" --local-addr=127.0.0.1 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port}"
    commands = [
        python(
            f"-m torch.distributed.run {flags} --max-restarts={restarts} --node_rank={node} {ROOT}/train.py {settings}"
        )
        for node in (0, 1)
    ]
    return [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for command in commands
    ]


def test_two_nodes_shard_within_and_replicate_across():
    muon = "arch=fast optimizer=muon learning_rate=1e-3 ngram_rows=1001 ngram_lr=0.1"
    train(f"{muon} out_dir=nodes max_iters=3")
    for agent in agents("init_from=resume out_dir=nodes max_iters=6 strategy=hybrid", ranks=2):
        finish(agent)
    train(muon)
    assert_same_run("default", "nodes", 1e-4)
    assert len(list(Path("runs/nodes/checkpoints/step-00000006").glob("model-*"))) == 2


def test_a_hung_rank_ends_the_other_node_within_the_timeout():
    first, second = agents("max_iters=100000 timeout=10", ranks=1)
    wait_for(steps, first)
    (worker,) = psutil.Process(second.pid).children()
    worker.suspend()
    try:
        assert "lost contact with another rank" in finish(first, code=1)
    finally:
        worker.kill()
        finish(second, code=None)


def test_after_a_rank_dies_the_job_finishes_by_itself():
    train("out_dir=base max_iters=1")
    Path("r.py").write_text(
        "import os, time\n"
        "def f(completion):\n"
        "    rank = os.environ['RANK']\n"
        "    if os.path.exists('runs/default/checkpoints/step-00000003') and not os.path.exists(rank):\n"
        "        open(rank, 'w')\n"
        "        os.kill(os.getpid(), 9) if rank == '1' else time.sleep(8)\n"  # so the nodes count restarts differently
        "    return len(completion)\n"
    )
    Path("config.yaml").write_text(Path("config.yaml").read_text() + "  init_from: base\n")
    outputs = [
        finish(agent) for agent in agents(f"{OBJECTIVES['grpo'].replace('=base', '=auto')} timeout=30", 1, restarts=2)
    ]
    assert "resuming from" in "".join(outputs) and metrics(name="iter") == list(range(7))


def test_a_signal_to_one_rank_saves_on_all():
    process = spawn("max_iters=100000 eval_interval=10", ranks=2)
    wait_for(steps, process)
    psutil.Process(process.pid).children()[-1].send_signal(signal.SIGUSR1)
    assert "resume:  torchrun --standalone --nproc_per_node=2" in finish(process, code=None)
    assert steps()[-1] == metrics()[-1]["iter"]

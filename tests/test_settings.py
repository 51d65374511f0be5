import dataclasses
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from torch.distributed import DistBackendError

import errors
from settings import FIELDS, make_config, merge, read_launch, read_recipe
from trainer_config import SECTION_OF, TrainerConfig
from utils import UserError

from helpers import ROOT, metrics, train, weights


def config(*arguments):
    return read_launch(list(arguments)).config


def test_defaults_are_those_that_existing_files_rely_on():
    expected = {
        "eval_interval": 500, "log_interval": 10, "eval_iters": 150, "gradient_accumulation_steps": 2,
        "batch_size": 128, "block_size": 256, "dropout": 0.1, "learning_rate": 4e-4, "max_iters": 3000,
        "weight_decay": 0.0, "beta2": 0.95,
    }  # fmt: skip
    assert TrainerConfig().training.model_dump(include=set(expected)) == expected


def test_a_file_reads_the_same_however_it_was_saved():
    rng = random.Random(0)
    for _ in range(30):
        colon, indent, end = rng.choice([": ", " : ", ":   "]), " " * rng.randint(1, 4), rng.choice(["\n", "\r\n"])
        values = {
            "learning_rate": ["3e-4", "0.0003", "'3E-4'"],
            "bias": ["True", "true", "yes"],
            "max_iters": ["1e3", "1000", "1_000"],
        }
        lines = ["training:", *(f"{indent}{key}{colon}{rng.choice(forms)} # note" for key, forms in values.items())]
        Path("c.yaml").write_bytes(end.join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        cfg = config("c.yaml").training
        assert (cfg.learning_rate, cfg.bias, cfg.max_iters) == (3e-4, True, 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training:\n  layer_sharing: = False", "training.layer_sharing is '= False'"),
        ("training:\n  lerning_rate: 1", "did you mean training.learning_rate"),
        ("training:\n  n_layer: 1", "did you mean model.n_layer"),
        ("trainig:\n  seed: 1", "did you mean training"),
        ("training:\n  seed: 1\n  seed: 2", "line 3: seed is set twice"),
        ("training:\n\tseed: 1", "c.yaml, line 2"),
        ("training:\n  batch_size: 1.5", "batch_size"),
        ("training:\n  learning_rate: nan", "learning_rate"),
        ("training:\n  epochs: 1\n  max_iters: 5", "keep one"),
        ("model:\n  n_embd: 30", "multiple of n_head"),
        ("data: &a\n  train: *a", "line 1: .*recursive"),
        ("just some text", "must hold sections"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        config("c.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer=adam", "training.optimizer is 'adam', but should be one of adamw, muon"),
        ("lr_schedule=cos", "training.lr_schedule is 'cos', but should be one of cosine, "),
        ("objective=ppo", "training.objective is 'ppo', but should be one of pretrain, sft"),
        ("objective=distill", "needs teacher"),
        ("objective=dpo train=null", "needs data.train"),
        ("objective=grpo group_size=4", "multiple of group_size"),
        ("vision_encoder=some/model", "needs objective=sft"),
        ("--compile", "--compile is no .* nor key=value"),
        ("compile=maybe", "training.compile"),
        ("max_itres=3", r"^unknown key max_itres; did you mean training.max_iters\?$"),
        ("device=gpu", "training.device"),
        ("muon_lr=0.1", "without optimizer=muon"),
        ("few_shot=1", "without tasks"),
        ("beta=0.3", "without objective=dpo"),
        ("offload=true", "without strategy=zero2"),
        ("strategy=zero3 optimizer=adafactor", "use zero1"),
        ("quantize=eetq", "8bit"),
        ("lora_rank=2", "needs a trained model"),
        ("train_or_dev=dev", "needs data.dev"),
        ("init_from=resume", "no run in"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(arguments, message):
    with pytest.raises(UserError, match=message):
        train(arguments)
    assert not Path("runs").exists()


def test_anchors_and_merges():
    lines = ["common: &common {seed: 5, max_iters: 9}", "training: {<<: *common, max_iters: 2}", "data:", "  sources:"]
    lines += ["    a: &a {train: a.txt, weight: 2}", "    b: {<<: *a, train: b.txt}"]
    Path("c.yaml").write_text("\n".join(lines))
    cfg = config("c.yaml")
    assert (cfg.seed, cfg.max_iters, cfg.sources["b"]) == (5, 2, {"train": "b.txt", "weight": "2"})


def test_a_recipe_that_would_never_end_gets_a_quick_line():
    nested = [f"  k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 9)}]" for n in range(30)]
    merged = [f"  k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}" for n in range(60)]
    recipes = ["\n".join(["data:", "  k0: &k0 {a: b}", *lines]) for lines in (nested, merged)]
    recipes += [f"data: {{template_args: {'{a: ' * depth}1{'}' * depth}}}" for depth in (150, 230, 300, 10**5)]
    for number, text in enumerate(recipes):
        Path(f"{number}.yaml").write_text(text)
    code = f"""
import resource, train, utils
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for number in range({len(recipes)}):
    try:
        train.main([f"{{number}}.yaml", "objective=sft", "train=rows.jsonl"])
    except utils.UserError as error:
        print("refused:", error)
"""
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=99)
    assert re.fullmatch(rb"(refused: .*over 1 MB.*\n){2}(refused: .*\n){3}refused: .*nested too deeply.*\n", said)


def test_keys_of_other_trainers_are_suggested_by_meaning_or_not_at_all():
    meant = {
        "max_length": "block_size", "pref_beta": "beta", "eval_steps": "eval_interval", "cutoff_len": "block_size",
        "num_train_epochs": "epochs", "data": "data.train", "lora_target": "target_modules",
    }  # fmt: skip
    for theirs, ours in meant.items():
        with pytest.raises(UserError, match=rf"did you mean (\w+\.)?{ours}\?"):
            config(f"{theirs}=1")
    fields = [field for kind in (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig) for field in dataclasses.fields(kind)]
    for name in {field.name for field in fields} - SECTION_OF.keys():
        if not re.fullmatch("|".join([*errors.THEIR_NAMES.values(), "activation_checkpointing_kwargs"]), name):
            assert errors.suggest(name, errors.KEYS) == "--help lists the keys", name


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (DistBackendError("NCCL error: ncclUnhandledCudaError\nFailed to CUDA calloc 6291456 bytes"), "out of memory"),
        (DistBackendError("NCCL error: Cuda failure 2 'out of memory'"), "out of memory"),
        (DistBackendError("NCCL error: remote process exited"), "lost contact"),
        (ModuleNotFoundError(name="backports"), "pip install backports.zstd$"),
    ],
)
def test_a_failure_is_named_for_its_cause(error, message):
    with pytest.raises(SystemExit, match=message):
        errors.exit_with(error)


def test_arguments_stay_text_and_reach_nested_keys():
    cfg = config("--wandb_run_name={a: __import__('os')}", "out_dir=007", "data.sources.a.train=x[1].txt", "n_layer=5")
    assert (cfg.training.wandb_run_name, cfg.training.out_dir) == ("{a: __import__('os')}", "007")
    assert (cfg.data.sources["a"]["train"], cfg.model.n_layer) == ("x[1].txt", 5)


def test_a_key_given_twice_takes_its_last_value():
    assert config("seed=1", "seed=2").training.seed == 2
    assert config("seed=1", "training.seed=2", "--seed=3").training.seed == 3


def test_objectives_that_compare_forward_passes_have_no_dropout_unless_it_is_set():
    Path("c.yaml").write_text("data:\n  train: rows.jsonl")
    rates = {name: config("c.yaml", f"objective={name}").training.dropout for name in ("sft", "dpo", "reward", "grpo")}
    assert rates == {"sft": 0.1, "dpo": 0, "reward": 0, "grpo": 0}
    assert config("c.yaml", "objective=dpo", "dropout=0.2").training.dropout == 0.2


def test_help_has_every_key_and_bare_keys_are_unique(capsys):
    with pytest.raises(SystemExit):
        train("--help")
    shown, bare = capsys.readouterr().out, [key.partition(".")[2] for key in FIELDS]
    assert len(set(bare)) == len(bare)
    for name in bare:
        assert re.search(rf"^  {name}=\S* +\w", shown, re.M), name


def test_the_dial_beats_the_file_and_yields_to_keys_beside_it():
    cfg = config("depth=4", "n_head=2")
    assert (cfg.model.n_layer, cfg.model.n_embd, cfg.model.n_head, cfg.training.tokens_per_param) == (4, 256, 2, 20)
    assert config("depth=4", "max_iters=7").training.tokens_per_param is None


@pytest.mark.parametrize(
    ("edit", "rate"),
    [
        ("", 0.35),
        ("arch=Fast", 0.35),
        ("tie_embeddings=true", 0.009),
        ("arch=llama", 0.009),
        ("arch=gpt2 tie_embeddings=no", 0.35),
    ],
)
def test_the_dial_gives_a_tied_embedding_the_rate_of_a_head(edit, rate):
    batch = "block_size=64 batch_size=64 gradient_accumulation_steps=1"
    assert config(*f"depth=2 {batch} {edit}".split()).training.embedding_lr == rate


def test_the_dial_has_no_table_from_depth_16():
    assert [config(f"depth={depth}").ngram for depth in (15, 16)] == [3, 1]
    assert config(f"{ROOT}/configs/node.yaml").ngram == 1
    assert config("depth=16", "ngram=3").ngram == 3


def test_a_preset_beside_the_dial_has_none_of_the_dials_own_parts():
    beside = config("depth=2", "arch=llama")
    assert not (beside.gated_attention or beside.value_embedding or beside.qk_norm)
    assert not (beside.token_shift or beside.key_shift)


@pytest.mark.parametrize(("text", "share"), [("true", 1), ("false", 0), ("0.25", 0.25)])
def test_a_token_shift_starts_at_the_share_that_is_given(text, share):
    train(f"token_shift={text} max_iters=0")
    assert weights().get("layers.0.mlp_shift", torch.zeros(16)).tolist() == [share] * 16


def test_the_dial_suits_the_width_that_is_trained():
    wide, deep = config("depth=1", "n_embd=4096"), config("depth=64")
    assert (wide.training.muon_lr, wide.model.ngram_rows) == (deep.training.muon_lr, 65536)


def test_the_dial_suits_the_model_that_a_run_starts_from():
    train("out_dir=base max_iters=1 depth=1 n_embd=16 tie_embeddings=true ngram=1")
    Path("dialled.yaml").write_text(Path("config.yaml").read_text().replace("n_embd: 16", "depth: 8"))
    tuned, alike = config("dialled.yaml", "init_from=base"), config("depth=2", "n_embd=16", "tie_embeddings=true")
    assert tuned.training.muon_lr == alike.training.muon_lr
    assert tuned.training.embedding_lr == alike.training.learning_rate


@pytest.mark.parametrize(
    ("edit", "noted"), [("", True), ("min_lr=1e-4", False), ("lr_decay_iters=6", False), ("decay_lr=false", False)]
)
def test_steps_at_a_rate_of_zero_are_noted(edit, noted, capsys):
    train("min_lr=0 lr_decay_iters=4 max_iters=4")
    train(f"init_from=resume max_iters=6 {edit}")
    assert ("rate is 0 from step 4" in capsys.readouterr().out) == noted == (metrics(name="lr")[-1] == 0)


@pytest.mark.parametrize(
    "recipe", [ROOT / "config.yaml", *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda path: path.name
)
def test_every_shipped_recipe_is_valid(recipe):
    settings = merge(read_recipe(recipe), {"data.train": "x"})
    assert make_config(settings).out_dir == settings["training.out_dir"]


@pytest.mark.parametrize(("budget", "expected"), [("max_tokens=1000", 3), ("epochs=1", 6), ("max_minutes=1e-9", 1)])
def test_budgets_become_steps(budget, expected):
    train(f"{budget} block_size=64")
    assert metrics()[-1]["iter"] == expected
    assert "val/loss" in metrics()[-1]


def test_a_dry_run_estimates_and_writes_nothing(capsys):
    train(f"{ROOT}/configs/gpt2.yaml tokenizer=byte train=text.txt dry_run=true")
    shown = capsys.readouterr().out
    assert all(
        part in shown for part in ("85,937,664 parameters", "294,912,000,000 tokens", "memory per rank", "time: about")
    )
    assert not Path("runs").exists()

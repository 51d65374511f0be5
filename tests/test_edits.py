"""An edit does what it says. Each test makes a user's edit in a copy of the source."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from model import Block
from trainer_config import Architecture

from editing import Copy
from helpers import OBJECTIVES, assert_same_run, metrics, train, weights
from ranks import on_ranks

BLOCK_INIT = "        self.mlp_shift = nn.Parameter(share) if arch.token_shift else None"
BLOCK_END = "        return x + self.dropout(h), routing"
MODEL_INIT = "        self.norm = norm(arch, C)"
LOGITS_END = "        return logits\n"


@pytest.fixture
def copy():
    return Copy()


def add_own_values(copy):
    copy.add_after(
        "model.py",
        BLOCK_INIT,
        """\
        self.gain = nn.Parameter(torch.zeros(arch.n_embd))
        self.mix = nn.Linear(arch.n_embd, arch.n_embd)
        self.register_buffer("ramp", torch.linspace(0.5, 1.5, arch.n_embd), persistent=False)
        self.register_buffer("calls", torch.tensor(10))
        self.alpha = nn.Parameter(torch.tensor(0.25))
        self.self_attn.v_proj.weight.data += torch.eye(arch.n_embd)
        self.self_attn.k_proj.weight.data.copy_(self.self_attn.q_proj.weight.data)
        self.mlp.up_proj.weight.data[3:].zero_()
        self.mlp.gate_proj.weight.data = F.normalize(self.mlp.gate_proj.weight.data, dim=1)
        nn.init.constant_(self.input_layernorm.weight, 0.5)""",
    )
    copy.replace(
        "model.py",
        BLOCK_END,
        "        self.calls += self.training\n"
        "        return x + self.dropout(h) * self.ramp + (self.gain + self.alpha) * self.mix(x), routing",
    )
    copy.add_after("model.py", MODEL_INIT, "        nn.init.eye_(self.layers[0].self_attn.o_proj.weight)")


def assert_own_values(edited, run):
    start = edited.weights(run)
    assert start["layers.1.gain"].tolist() == [0] * 16
    assert start["layers.1.input_layernorm.weight"].tolist() == [0.5] * 16
    assert start["layers.0.self_attn.o_proj.weight"].float().equal(torch.eye(16))
    assert 0.2 < start["layers.1.mix.weight"].abs().max() <= 0.25  # torch's own: uniform within 1 / sqrt(16)
    names = ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.up", "mlp.gate"]
    q, k, v, up, gate = (start[f"layers.1.{name}_proj.weight"].float() for name in names)
    assert q.equal(k) and not up[3:].any() and start["layers.1.alpha"] == 0.25
    assert [q.std(), (v - torch.eye(16)).std(), up[:3].std()] == pytest.approx([0.02] * 3, rel=0.3)
    assert gate.norm(dim=1).tolist() == pytest.approx([1] * 24, abs=0.01)
    assert start["layers.1.calls"] == 10 and "layers.1.ramp" not in start


@pytest.mark.parametrize("settings", ["", "activation_checkpointing=true", "dtype=pure_bfloat16"])
def test_new_parameters_and_buffers_start_with_their_own_values(copy, settings):
    add_own_values(copy)
    with copy.running() as edited:
        edited.train(f"{settings} max_iters=0")
        assert_own_values(edited, "default")


def test_buffers_are_resumed_and_exported(copy):
    add_own_values(copy)
    with copy.running() as edited:
        from engine.build import load_model
        from tools import export

        edited.train("out_dir=whole")
        edited.train("max_iters=3")
        edited.train("init_from=resume max_iters=6")
        edited.assert_same_run("whole", "default")
        assert edited.weights()["layers.0.calls"] == 10 + 6 * 2
        ids = torch.randint(257, (1, 20))
        edited.call(export, "to=exported")
        logits = load_model(edited.open_source("runs/default"), edited.CPU, "float32")(ids)[0]
        torch.testing.assert_close(load_model(edited.open_source("exported"), edited.CPU, "float32")(ids)[0], logits)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 0.05)):
        exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True, dtype=dtype)
        torch.testing.assert_close(exported(ids).logits, logits.to(dtype), atol=tolerance, rtol=0)


def test_a_copy_of_a_layer_starts_as_that_layer():
    arch = Architecture(vocab_size=8, block_size=4)
    block = Block(arch)
    torch.testing.assert_close(deepcopy(block).state_dict(), block.state_dict())
    assert block.mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_random_buffer_that_would_not_be_saved_is_refused(copy):
    copy.add_after("model.py", MODEL_INIT, '        self.register_buffer("turn", torch.randn(C), persistent=False)')
    with copy.running() as edited, pytest.raises(ValueError, match="random turn; drop its persistent=False"):
        edited.train()


def test_an_edit_that_only_training_would_run_is_told_of(copy, capsys):
    copy.add_after(
        "model.py", "        x, routings = self.features(ids, positions, images=images)", "        x = x / 4"
    )
    with copy.running() as edited:
        import sample
        from tools import export

        edited.train()
        edited.call(sample, "max_new_tokens=2")
        with pytest.raises(ValueError, match="Model.forward does more"):
            edited.call(export, "to=exported")
    assert capsys.readouterr().err.count("Model.forward does more") == 1


def test_a_new_switch_applies_to_a_trained_model_and_a_new_preset_has_a_name(copy, capsys):
    train("out_dir=base")
    copy.replace("trainer_config.py", "    qkv_bias: bool", "    gained: bool = False\n    qkv_bias: bool")
    copy.replace("trainer_config.py", '    "llama": {},', '    "mine": {"gained": True},\n    "llama": {},')
    copy.add_after("model.py", MODEL_INIT, "        self.gain = nn.Parameter(torch.ones(C)) if arch.gained else None")
    with copy.running() as edited:
        edited.train("init_from=base gained=true max_iters=0")
        edited.train("arch=mine out_dir=mine max_iters=0")
        assert "gain" in edited.weights() and "gain" in edited.weights("mine")
    assert "lacks: gain" in capsys.readouterr().out


def test_a_groups_own_rate_is_used(copy):
    train("optimizer=sgd max_iters=1 out_dir=usual")
    copy.replace("optim.py", '{"weight_decay": 0.0}', '{"weight_decay": 0.0, "lr": 50 * cfg.learning_rate}')
    with copy.running() as edited:
        edited.train("optimizer=sgd max_iters=1")
    usual, moved = (weights(run)["norm.weight"] - 1 for run in ("usual", "default"))
    torch.testing.assert_close(moved, 50 * usual, atol=1e-5, rtol=0)


def cap_logits(copy, cap=0.5):
    copy.replace("model.py", LOGITS_END, f"        return {cap} * torch.tanh(logits / {cap})\n")


def test_every_path_follows_a_change_to_the_logits(copy, capsys):
    """With the logits turned around, a path that missed the edit would be far off, and would prefer other tokens."""
    train("out_dir=base max_iters=30 tie_embeddings=false")
    for name, arguments in OBJECTIVES.items():
        train(f"{arguments} out_dir={name} max_iters=2")
    # The same model, with its head negated twice: once in the stored weights and once in `logits`.
    copy.replace("model.py", LOGITS_END, "        return -logits\n")
    read = "            pieces = [read() for *_, read in sorted(parts[name])]"
    copy.add_after("resume.py", read, "            pieces = [-pieces[0]] if name == 'lm_head.weight' else pieces")
    with copy.running() as edited:
        import sample

        for name in ("pretrain", "sft", "dpo", "grpo"):
            edited.train(f"{OBJECTIVES[name]} out_dir=edited-{name} max_iters=2")
            for metric in ("train/loss", "val/loss", "grad_norm"):
                assert metrics(f"edited-{name}", metric) == pytest.approx(metrics(name, metric), abs=1e-4), name
        capsys.readouterr()
        edited.call(sample, "out_dir=base prompt=the temperature=0 max_new_tokens=20")
    import sample

    sample.main(["out_dir=base", "prompt=the", "temperature=0", "max_new_tokens=20"])
    text = capsys.readouterr().out
    assert text[: len(text) // 2] == text[len(text) // 2 :]


def test_a_cap_on_the_logits_is_trained_taught_and_exported(copy, capsys):
    cap_logits(copy)
    with copy.running() as edited:
        from engine.build import load_model
        from tools import export

        edited.train("out_dir=base max_iters=30 eval_interval=30")
        edited.train("init_from=base objective=distill teacher=base kd_coef=1 max_iters=1 out_dir=student")
        edited.call(export, "out_dir=base to=exported")
        model = load_model(edited.open_source("runs/base"), edited.CPU, "float32")
    floor = -torch.tensor([0.5] + [-0.5] * 256).log_softmax(0)[0]  # no capped model can do better
    assert floor < metrics("base", "train/loss")[-1] < floor + 0.2
    assert metrics("student", "train/loss") == pytest.approx([0], abs=1e-6)
    assert "Model.logits does more" in capsys.readouterr().err
    ids = torch.randint(257, (1, 20))
    logits = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)(ids).logits
    assert logits.abs().max() <= 0.5
    torch.testing.assert_close(model(ids[:, :-1], ids[:, 1:])[0], F.cross_entropy(logits[0, :-1], ids[0, 1:]) * 19)


def rename_weight(copy):
    copy.replace("model.py", "self.post_attention_layernorm", "self.mlp_norm", times=2)


def add_weight(copy):
    copy.add_after("model.py", MODEL_INIT, "        self.gain = nn.Parameter(torch.full((C,), 2.0))")
    copy.replace("model.py", "return self.norm(x), routings", "return self.norm(x) * self.gain, routings")


def remove_weight(copy):
    copy.replace("model.py", MODEL_INIT, "        self.norm = nn.Identity()")


@pytest.mark.parametrize(
    ("edit", "new", "unused"),
    [
        (rename_weight, "layers.*.mlp_norm.weight", "layers.*.post_attention_layernorm.weight"),
        (add_weight, "gain", ""),
        (remove_weight, "", "norm.weight"),
    ],
)
def test_weights_that_no_longer_match_are_named_and_never_invented(copy, edit, new, unused, capsys):
    train("out_dir=base")
    train("init_from=base lora_rank=2 out_dir=lora max_iters=1")
    edit(copy)
    with copy.running() as edited:
        import sample
        from tools import evaluate, export

        for run in ("base", "lora"):
            commands = [(edited.train_script, "init_from=resume max_iters=9"), (sample, ""), (evaluate, "")]
            for module, arguments in [*commands, (export, "to=exported")]:
                with pytest.raises(ValueError, match="does not fit model.py") as error:
                    edited.call(module, f"out_dir={run} {arguments}")
                assert (f"only model.py has {new}" in str(error.value)) == bool(new)
                assert (f"only the stored model has {unused}" in str(error.value)) == bool(unused)
        capsys.readouterr()
        edited.train("init_from=base lora_rank=2 max_iters=0")
        said = capsys.readouterr().out
        assert (f"lacks: {new}" in said, f"no place for: {unused}" in said) == (bool(new), bool(unused))
        started = edited.weights()
        edited.train("init_from=resume max_iters=2")
        edited.call(sample, "max_new_tokens=2")
    before = weights("base", "best")
    assert all(value.equal(before[name]) for name, value in started.items() if name in before)
    assert "gain" not in started or started["gain"].tolist() == [2] * 16


def test_a_changed_preset_leaves_stored_runs_alone(copy):
    settings = "arch=fast ngram_rows=64"
    train(f"{settings} out_dir=whole")
    train(f"{settings} max_iters=3")
    train("init_from=default out_dir=tuned")
    copy.replace("trainer_config.py", "    qk_norm: bool", "    doubled: bool = False\n    qk_norm: bool")
    copy.replace("trainer_config.py", '"mlp": "relu2", "qk_norm": True', '"mlp": "gelu", "doubled": True')
    copy.replace("model.py", "return self.norm(x), routings", "return self.norm(x) * (1 + self.arch.doubled), routings")
    with copy.running() as edited:
        edited.train("init_from=default out_dir=tuned-again")
        edited.train("init_from=resume max_iters=4")
        edited.train("init_from=resume max_iters=6")
        edited.train(f"{settings} out_dir=new max_iters=0")
    torch.testing.assert_close(weights("whole"), weights(), atol=0, rtol=0)
    assert_same_run("tuned", "tuned-again")
    new = json.loads(Path("runs/new/run.json").read_bytes())["architecture"]
    assert (new["mlp"], new["doubled"]) == ("gelu", True)
    train("init_from=resume max_iters=7")  # the edit is undone: a run in which the switch was off goes on
    with pytest.raises(ValueError, match="doubled=True, a key that trainer_config.py lacks"):
        train("init_from=resume out_dir=new")


def add_optimizer(copy):
    """Every kind of state that it keeps changes the size of its steps."""
    copy.append(
        "engine/optimizers.py",
        """
class Odd(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "boost": 1.0})
        self.own = {"steps": 0, "total": torch.zeros(()), "by_number": {3: 1.0}}

    def state_dict(self):
        return super().state_dict() | {"own": self.own}

    def load_state_dict(self, state):
        self.own = state["own"]
        super().load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.own["steps"] += 1
        self.own["by_number"][3] *= 1.5
        self.own["total"] += 0.25 * self.own["by_number"][3]
        self.state["rates"] = [*self.state.get("rates", []), self.param_groups[0]["lr"]]
        for group in self.param_groups:
            group["boost"] *= 1.1
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["recent"] = [*state.get("recent", [])[-1:], p.grad.clone()]
                size = group["boost"] * state["count"] * self.own["steps"] * sum(self.state["rates"])
                for grad in state["recent"]:
                    p.sub_(grad, alpha=size * self.own["total"].item() * 0.05)


OPTIMIZERS["odd"] = lambda groups, cfg: Odd(groups, cfg.learning_rate)
""",
    )


def test_all_the_state_of_a_new_optimiser_is_resumed(copy, capsys):
    add_optimizer(copy)
    with copy.running() as edited:
        edited.train("optimizer=odd out_dir=whole")
        edited.train("optimizer=odd max_iters=3")
        edited.train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    assert not capsys.readouterr().err


def test_state_that_cannot_be_saved_is_named_and_the_run_is_kept(copy, capsys):
    add_optimizer(copy)
    copy.replace("engine/optimizers.py", '{"steps": 0,', '{"source": torch.Generator(), "steps": 0,')
    with copy.running() as edited:
        edited.train("optimizer=odd")
        edited.train("init_from=resume max_iters=7")
    assert "/own/source is not saved" in capsys.readouterr().err


def add_value_embeddings(copy):
    """A table in a list, and another inside each block."""
    copy.add_after("model.py", MODEL_INIT, "        self.values = nn.ModuleList([nn.Embedding(V, C)])")
    copy.add_after("model.py", BLOCK_INIT, "        self.table = nn.Embedding(4096, arch.n_embd)")
    copy.replace("model.py", "x = self.embed_tokens(ids)", "x = self.embed_tokens(ids) + self.values[0](ids)")
    copy.replace("model.py", BLOCK_END, "        return x + self.dropout(h) + self.table.weight[0], routing")


def test_an_embedding_anywhere_learns_at_the_embeddings_rate_and_is_not_multiplied(copy, capsys):
    settings = "depth=2 n_embd=16 ngram=1 zero_init=false embedding_lr=0.3 tokens_per_param=0.05"
    train(f"{settings} out_dir=plain")
    add_value_embeddings(copy)
    with copy.running() as edited:
        edited.train(settings)
        for steps in (0, 1):
            edited.train(f"{settings.rpartition(' ')[0]} max_iters={steps} out_dir=after-{steps}")
    assert "peak rates: embeddings (5) 0.3," in capsys.readouterr().out
    for name in ("values.0.weight", "layers.1.table.weight"):  # Adam's first step is its rate
        assert (weights("after-1")[name] - weights("after-0")[name]).abs().max() == pytest.approx(0.3, rel=1e-3)
    records = [json.loads(Path("runs", run, "run.json").read_bytes()) for run in ("plain", "default")]
    assert records[0]["last_step"] > 1
    assert all(records[0][key] == records[1][key] for key in ("last_step", "flops_per_token"))


def test_a_term_in_the_training_loss_trains_and_leaves_validation_alone(copy):
    train("out_dir=plain")
    line = "        losses = cross_entropy(logits, targets)"
    copy.add_after("model.py", line, "        losses = losses + 0.01 * logits.logsumexp(-1) ** 2")
    with copy.running() as edited:
        edited.train()
        source = edited.open_source("runs/default")
        model = edited.frozen_model(source.arch, source.weights, edited.CPU, "float32")
    assert metrics(name="val/loss")[0] == metrics("plain", "val/loss")[0]
    assert metrics(name="train/loss")[0] - metrics("plain", "train/loss")[0] == pytest.approx(0.01 * 5.55**2, abs=0.01)
    assert metrics(name="grad_norm")[0] != metrics("plain", "grad_norm")[0]
    ids = torch.randint(257, (1, 9))
    torch.testing.assert_close(model(ids, ids)[0], F.cross_entropy(model(ids)[0][0], ids[0], reduction="sum"))


def test_the_count_the_loss_and_the_tokens_follow_shortened_rows(copy):
    train("out_dir=plain")
    copy.add_after(
        "train.py",
        "    batches = task.next_step(state)",
        "    for batch in batches:\n        batch.inputs = {name: rows[:, :16] for name, rows in batch.inputs.items()}",
    )
    with copy.running() as edited:
        edited.train()
    assert metrics(name="train/loss")[0] == pytest.approx(metrics("plain", "train/loss")[0], abs=0.05)
    assert metrics(name="tokens") == [tokens // 4 for tokens in metrics("plain", "tokens")]


@pytest.mark.parametrize(
    ("line", "edit"),
    [("return text_batch(rows)", "rows = [row[:17] for row in rows]"), ('return loss, {"loss"', "loss = 2 * loss")],
)
def test_an_edit_to_the_task_also_holds_in_a_run_that_needs_objectives(copy, line, edit):
    train("out_dir=unedited")
    copy.replace("train.py", f"        {line}", f"        {edit}\n        {line}")
    with copy.running() as edited:
        edited.train("out_dir=plain")
        edited.train("eval_train=true")
    assert metrics(name="train/loss") == metrics("plain", "train/loss") != metrics("unedited", "train/loss")


def log_gradients(copy):
    copy.add_after(
        "train.py",
        '            metrics: dict[str, Any] = {"lr": lr, "grad_norm": grad_norm}',
        '            metrics["mine"] = sum(p.grad.square().sum() for p in task.model.parameters()).sqrt()',
    )


def test_the_gradients_are_there_to_be_logged(copy):
    log_gradients(copy)
    with copy.running() as edited:
        edited.train("grad_clip=1.5")
    norms = metrics(name="grad_norm")
    assert min(norms) < 1.5 < max(norms)
    assert metrics(name="mine") == pytest.approx([min(norm, 1.5) for norm in norms], rel=1e-4)


def test_edits_do_the_same_under_every_strategy(copy):
    for edit in (add_own_values, cap_logits, add_optimizer, log_gradients):
        edit(copy)
    strategies, jobs = ("ddp", "zero1", "zero3"), []
    for strategy in strategies:
        jobs.append(f"optimizer=odd strategy={strategy} out_dir={strategy}-start max_iters=0")
        jobs.append(f"optimizer=odd strategy={strategy} out_dir={strategy} max_iters=3")
        jobs.append(f"init_from=resume out_dir={strategy} max_iters=6")
    with copy.running() as edited:
        edited.train("optimizer=odd batch_size=6 gradient_accumulation_steps=1")  # one call a step, as on each rank
        assert "warning" not in on_ranks(2, [f"{job} eval_iters=1" for job in jobs])
        for strategy in strategies:
            assert_own_values(edited, f"{strategy}-start")
            flat = [{name: w.flatten() for name, w in edited.weights(run).items()} for run in (strategy, "default")]
            torch.testing.assert_close(*flat, atol=1e-5, rtol=0)
            assert metrics(strategy, "mine") == pytest.approx(metrics(name="mine"), rel=1e-4)
        edited.train("init_from=resume out_dir=zero3 strategy=ddp max_iters=7")


def test_export_notices_an_edit_that_shows_only_far_into_the_context(copy, capsys):
    train("out_dir=base block_size=200")
    copy.add_after(
        "model.py",
        "    B, H, T, D = q.shape",
        "    if T > 190:\n        mask = torch.ones(1, 1, T, T, dtype=torch.bool).tril().triu(-189)",
    )
    with copy.running() as edited:
        from engine.build import load_model
        from tools import export

        edited.call(export, "out_dir=base to=exported")
        ids = torch.randint(257, (1, 200))
        logits = load_model(edited.open_source("runs/base"), edited.CPU, "float32")(ids)[0]
    warning = capsys.readouterr().err
    assert "no longer computes what LlamaForCausalLM does" in warning and re.search(r"position 19\d of 200", warning)
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    torch.testing.assert_close(exported(ids).logits, logits)


def test_export_notices_an_edit_that_acts_on_the_end_of_a_document(copy, capsys):
    train()
    copy.replace("model.py", "x = self.embed_tokens(ids)", "x = self.embed_tokens(ids) * (1 + (ids[..., None] == 256))")
    with copy.running() as edited:
        from tools import export

        edited.call(export, "to=exported")
    assert "no longer computes what LlamaForCausalLM does" in capsys.readouterr().err


def test_an_adapter_for_an_edited_model_is_not_exported(copy):
    from tools import export

    train("out_dir=base")
    export.main(["out_dir=base", "to=pretrained"])
    cap_logits(copy, cap=30.0)
    with copy.running() as edited:
        from tools import export

        edited.train("init_from=pretrained lora_rank=2 max_iters=1")
        with pytest.raises(ValueError, match="no longer computes .* drop adapter=true"):
            edited.call(export, "to=exported adapter=true")
    assert not Path("exported").exists()


def test_export_refuses_code_that_it_cannot_carry(copy):
    train("arch=fast ngram_rows=64 max_iters=0")
    copy.add_after("model.py", "from trainer_config import Architecture", "from utils import say")
    with copy.running() as edited:
        from tools import export

        with pytest.raises(ValueError, match="model.py imports utils, which an export cannot carry"):
            edited.call(export, "to=exported")

import json
import math
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

from checkpoint import State
from objectives import make_task
from objectives.answers import matches
from objectives.judge import logprobs
from settings import read_launch
from tools import evaluate, export
from utils import UserError

from helpers import CPU, OBJECTIVES, assert_same_run, call, metrics, train, weights, write_rows

ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 6,
}


@pytest.fixture(autouse=True)
def base(workspace):
    train("out_dir=base tie_embeddings=false")


def set_up(arguments):
    launch = read_launch([*arguments.split(), "batch_size=6", "gradient_accumulation_steps=1"])
    objective = make_task(launch, CPU, "float32")
    objective.make_model(None)
    return objective, objective.model


def twin(model, kind=transformers.AutoModelForCausalLM, run="base"):
    """The model in transformers, with the weights that ours has now."""
    call(export, f"out_dir={run} to=hf overwrite=true")
    theirs = kind.from_pretrained("hf")
    for name, p in model.named_parameters():
        theirs.get_parameter(name if name.startswith(("lm_head", "score")) else f"model.{name}").data[: len(p)] = p.data
    return theirs, transformers.AutoTokenizer.from_pretrained("hf")


def nudge(model):
    for p in model.parameters():
        p.data += 0.02 * torch.randn_like(p)


def assert_same_loss_and_gradients(objective, model, batch, theirs, their_loss):
    loss = objective.loss(model, batch)[0] / batch.count
    loss.backward()
    their_loss.backward()
    torch.testing.assert_close(loss, their_loss, atol=1e-4, rtol=1e-4)
    for name, p in model.named_parameters():
        other = theirs.get_parameter(name if name.startswith(("lm_head", "score")) else f"model.{name}")
        torch.testing.assert_close(p.grad, other.grad[: len(p)], atol=1e-4, rtol=1e-4)
    assert max(p.grad.abs().max() for p in model.parameters()) > 1e-2


def trl_loss(trainer, theirs):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer.compute_loss(theirs, trainer.data_collator(list(trainer.train_dataset)))


def six_rows(fields):
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()[:6]]
    rows = [{name: row[name.replace("completion", "chosen")] for name in fields} for row in rows]
    write_rows("six.jsonl", rows)
    return datasets.Dataset.from_list(rows), "train=six.jsonl val=six.jsonl chat_template=none"


@pytest.mark.parametrize("masked", [True, False])
def test_sft_matches_trl(masked, val_may_be_train):
    rows, data = six_rows(["prompt", "completion"])
    objective, model = set_up(f"init_from=base objective=sft {data} mask_prompt={masked}")
    theirs, tokenizer = twin(model)
    trainer = trl.SFTTrainer(
        theirs,
        trl.SFTConfig("out", completion_only_loss=masked, **ARGUMENTS),
        train_dataset=rows,
        processing_class=tokenizer,
    )
    assert_same_loss_and_gradients(objective, model, objective.next_step(State())[0], theirs, trl_loss(trainer, theirs))


@pytest.mark.parametrize(("ours", "kind"), [("", "sigmoid"), ("ipo=true", "ipo")])
def test_dpo_matches_trl(ours, kind, val_may_be_train):
    rows, data = six_rows(["prompt", "chosen", "rejected"])
    objective, model = set_up(f"init_from=base objective=dpo {data} beta=0.3 {ours}")
    reference, tokenizer = twin(model)
    nudge(model)
    theirs, _ = twin(model)
    trainer = trl.DPOTrainer(
        theirs,
        reference,
        trl.DPOConfig("out", beta=0.3, loss_type=[kind], **ARGUMENTS),
        train_dataset=rows,
        processing_class=tokenizer,
    )
    assert_same_loss_and_gradients(objective, model, objective.next_step(State())[0], theirs, trl_loss(trainer, theirs))


def test_smoothing_the_nll_term_and_critical_tokens_follow_their_formulas():
    def token_losses(model, example):
        ids = torch.tensor(example.ids, dtype=torch.long)
        return F.cross_entropy(model(ids[None, :-1])[0][0], ids[1:], reduction="none")[example.weights[1:] > 0]

    objective, model = set_up(OBJECTIVES["dpo"] + " label_smoothing=0.2")
    nudge(model)
    row = objective.data.row(0)
    (chosen, rejected), (chosen_ref, rejected_ref) = (
        [token_losses(m, side) for side in row[0]] for m in (model, objective.reference)
    )
    h = 0.1 * (rejected.sum() - chosen.sum() - rejected_ref.sum() + chosen_ref.sum())
    expected = -0.8 * F.logsigmoid(h) - 0.2 * F.logsigmoid(-h) + 0.3 * chosen.mean()
    torch.testing.assert_close(objective.loss(model, objective.collate([row]))[0], expected)
    objective, model = set_up(OBJECTIVES["sft"] + " critical_alpha=5")
    row = objective.data.row(0)
    scale = torch.tensor([5.0 if id in (97, 101) else 1.0 for id in row[0][0].ids[row[0][0].weights > 0]])
    batch = objective.collate([row])
    assert 5 in scale and batch.count == scale.sum()
    torch.testing.assert_close(objective.loss(model, batch)[0], (token_losses(model, row[0][0]) * scale).sum())


def test_the_reward_loss_matches_trl(val_may_be_train):
    rows, data = six_rows(["prompt", "chosen", "rejected"])
    train(f"init_from=base objective=reward {data} out_dir=scorer max_iters=1")
    objective, model = set_up(f"init_from=scorer objective=reward {data}")
    nudge(model)
    theirs, tokenizer = twin(model, transformers.AutoModelForSequenceClassification, "scorer")
    trainer = trl.RewardTrainer(
        theirs, trl.RewardConfig("out", **ARGUMENTS), train_dataset=rows, processing_class=tokenizer
    )
    assert_same_loss_and_gradients(objective, model, objective.next_step(State())[0], theirs, trl_loss(trainer, theirs))


def test_grpo_scores_at_the_temperature_it_samples_at_and_matches_trl():
    objective, model = set_up(OBJECTIVES["grpo"] + " temperature=0.7 kl_weight=0.5 clip_eps=0.05")
    state, (reference, tokenizer) = State(), twin(model)
    (batch,) = objective.next_step(state)
    torch.testing.assert_close(logprobs(model, batch, 0.7)[0], batch.extra["old"], atol=1e-4, rtol=0)
    rollout = state.objective["rollout"]
    rewards = torch.tensor([row["reward"] for row in rollout]).view(2, 3)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    nudge(model)
    theirs, _ = twin(model)
    config = trl.GRPOConfig(
        "out", loss_type="grpo", beta=0.5, epsilon=0.05, temperature=0.7, num_generations=3, **ARGUMENTS
    )
    config.use_bias_correction_kl = False
    rows = datasets.Dataset.from_list([{"prompt": "a"}] * 6)
    trainer = trl.GRPOTrainer(theirs, lambda **_: [], config, train_dataset=rows, processing_class=tokenizer)

    def padded(key, side, ones=False):
        return torch.nn.utils.rnn.pad_sequence(
            [torch.tensor([1] * len(row[key]) if ones else row[key]) for row in rollout], True, 0, side
        )

    inputs = {
        "prompt_ids": padded("prompt", "left"), "prompt_mask": padded("prompt", "left", True),
        "completion_ids": padded("tokens", "right"), "completion_mask": padded("tokens", "right", True),
        "old_per_token_logps": padded("logprobs", "right"), "advantages": advantages,
    }  # fmt: skip
    ids, mask = (torch.cat((inputs[f"prompt_{part}"], inputs[f"completion_{part}"]), 1) for part in ("ids", "mask"))
    length = inputs["completion_ids"].shape[1]
    scores = (reference(ids, attention_mask=mask).logits[:, -length - 1 : -1].detach() / 0.7).log_softmax(-1)
    inputs["ref_per_token_logps"] = scores.gather(2, inputs["completion_ids"][..., None])[..., 0]
    trainer.current_gradient_accumulation_steps = 1
    assert_same_loss_and_gradients(objective, model, batch, theirs, trainer.compute_loss(theirs.train(), inputs))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_resumes_exactly_even_when_its_starting_run_is_gone(name):
    train(f"{OBJECTIVES[name]} out_dir=whole")
    train(f"{OBJECTIVES[name]} max_iters=3")  # for GRPO, halfway through a rollout
    shutil.rmtree("runs/base")
    train("init_from=resume max_iters=6 sample_tokens=4")
    assert_same_run("whole", "default")


@pytest.mark.parametrize("adapter", ["lora_rank=2", "continue_adapter=true", "lora_rank=2 dtype=bfloat16 batch_size=1"])
def test_dpo_from_an_sft_adapter_starts_at_ln_2_and_keeps_that_reference(adapter):
    train("init_from=base objective=sft train=rows.jsonl lora_rank=4 out_dir=sft")
    settings = f"init_from=sft objective=dpo train=rows.jsonl {adapter}"
    train(f"{settings} out_dir=whole")
    train(f"{settings} max_iters=3")
    train("init_from=resume max_iters=6")
    assert metrics(name="train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics()[-1]["val/margin"] > 0
    assert_same_run("whole", "default")


@pytest.mark.parametrize("adapter", ["", "lora_rank=2"])
@pytest.mark.parametrize("objective", ["sft", "dpo", "reward", "grpo", "distill"])
def test_evaluate_gives_what_training_ended_with(objective, adapter, capsys):
    train(f"{OBJECTIVES[objective]} init_from=base eval_tokens=0 {adapter}")
    capsys.readouterr()
    call(evaluate, "checkpoint=last")
    judged = json.loads(capsys.readouterr().out)
    logged = {name: value for name, value in metrics()[-1].items() if name.startswith("val/")}
    assert logged and {name: judged[name] for name in logged} == pytest.approx(logged, abs=1e-4)


def test_a_reward_model_reports_per_file_scores_text_and_rewards_grpo(capsys, val_may_be_train):
    shutil.copy("rows.jsonl", "a.jsonl")
    write_rows("b.jsonl", [{"prompt": "1 cat", "chosen": "nooo", "rejected": "the cat sat"}])
    train(
        OBJECTIVES["reward"]
        + " val=[a.jsonl,b.jsonl] save_delta_scores=true out_dir=scorer max_iters=12 eval_interval=12"
    )
    assert (metrics("scorer")[-1]["val/accuracy/a.jsonl"], metrics("scorer")[-1]["val/accuracy/b.jsonl"]) == (1, 0)
    margin = json.loads(Path("runs/scorer/margins/step-00000012.jsonl").read_text().splitlines()[-1])
    write_rows("new.jsonl", [{"prompt": "1 cat", "completion": text} for text in ("nooo", "the cat sat")])
    capsys.readouterr()
    call(evaluate, "out_dir=scorer score=new.jsonl")
    first, second = (json.loads(line)["score"] for line in capsys.readouterr().out.splitlines())
    assert margin == {"row": "b.jsonl, line 1", "margin": pytest.approx(first - second, abs=1e-4)}
    train("init_from=base objective=grpo train=rows.jsonl group_size=3 max_new_tokens=4 reward_fn=scorer max_iters=1")
    assert {"train/reward", "train/kl", "train/length"} <= set(metrics()[-1]) and list(
        Path("runs/default/samples").iterdir()
    )
    for scale in (True, False):
        train(OBJECTIVES["reward"] + f" downscale_weight={scale} max_iters=0 out_dir={scale}")
    torch.testing.assert_close(weights(True)["score.weight"], weights(False)["score.weight"] / 10)


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("9 * 2 = 18 dollars.", "She makes <<9*2=18>>18.\n#### 18", True),
        ("#### $1,200.00 in 3 days", "x\n#### 1200", True),
        ("It is 18, not 19", "#### 18", False),
        ("20-2", -2, False),
        ("1/2", 2, False),
        ("it is .5", 0.5, True),
        ("#### Step 1\nso 72", 72, True),
        ("so -2", -2, True),
        (" Paris.", "paris", True),
        ("", "#### 0", False),
        (r"so $\boxed{\dfrac{3}{4}}$, in 2 steps", 0.75, True),
        (r"\boxed{1{,}200} or \boxed{1\,300}", "1,300", True),
        (r"\boxed{x = -2\frac12 \text{ kg}}", "-5/2", True),
        (r"\boxed{1.5 \times 10^{3}}", "#### 1500", True),
        (r"\boxed{\frac{\sqrt3}{2}}", r"thus \boxed{\frac{ \sqrt{3} }{2}}", True),
        (r"\boxed{3 + 4}", 4, False),
        (r"\boxed{5} as 2 + 2 = 4", 4, False),
        ("<think>4</think> no idea", 4, False),
        ("<think>it is 5", 5, False),
        (r"\boxed{\textbf{42}}", "42 kg", True),
        (r"\boxed{5\text{ cm}^2}", 5, True),
        (r"\boxed{5 cm}", 5, True),
        (r"\boxed{5 or 6}", 5, False),
        (r"\boxed{2x}", 2, False),
        (r"\boxed{10^3}", "1 000", True),
        (r"\boxed{\frac{1.5}{3}}", "1 / 2", True),
        (r"\boxed{5\text{ million}}", 5e6, True),
        (r"\boxed{1/0}", 1, False),
        ("So it is 1.5e3.", 1500, True),
        ("It is 1 000 dollars", 1000, True),
        ("It is 1 1/2 cups.", 1.5, True),
        ("The area is 12 m^2.", 12, True),
        (r"It is \sqrt{2}", 2, False),
        ("It is 2^5", 5, False),
        (r"It is $3\pi$", 3, False),
        (r"\boxed{(B)}", "B", True),
        ("B. Paris", "B", True),
        ("A cat", "A", False),
    ],
)
def test_answer_matching(completion, answer, right):
    assert matches(completion, answer) is right


def test_rewards_are_weighed_logged_and_may_pass_over_a_row(capsys, val_may_be_train):
    Path("many.py").write_text(
        "def length(completion):\n    return len(completion)\n"
        "def odd(completion, number):\n    return 10 if number % 2 else None\n"
        "def forgetful(completion):\n    len(completion)\n"
    )
    write_rows("some.jsonl", [{"prompt": "p", "number": n} | ({"answer": "?"} if n % 2 else {}) for n in range(6)])
    grpo = "init_from=base objective=grpo train=some.jsonl val=some.jsonl group_size=3 max_new_tokens=2 shuffle=false"
    train(f"{grpo} reward_fn=answer,many.py:length,many.py:odd reward_weights=1,0.5,2 max_iters=1")
    row = metrics()[-1]
    for split in ("train", "val"):
        assert (row[f"{split}/reward/odd"], row[f"{split}/reward/answer"]) == (10, 0)
        assert row[f"{split}/reward"] == pytest.approx(0.5 * row[f"{split}/reward/length"] + 2 * 10 / 2)
    assert "nothing to learn" not in capsys.readouterr().err
    train(f"{grpo} reward_fn=many.py:odd suppress_tokens=[256] max_iters=3 out_dir=flat")
    assert metrics("flat", "train/no_variance") == metrics("flat", "train/cut_off") == [1, 1, 1]
    assert "nothing to learn from" in capsys.readouterr().err
    train(f"{grpo} reward_fn=many.py:length,many.py:forgetful max_iters=2 out_dir=none")
    assert capsys.readouterr().err.count("the reward forgetful returned None") == 1


def test_a_started_answer_is_continued():
    talk = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "It is "}]
    for field, end in {"prompt": "Assistant:\nIt is ", "messages": "Assistant:\n"}.items():
        write_rows("begun.jsonl", [{field: talk, "answer": 4}] * 4)
        objective, _ = set_up("init_from=base objective=grpo train=begun.jsonl group_size=3 max_new_tokens=2")
        assert objective.tokenizer.decode(objective.data.row(0)[0][0].ids.tolist()).endswith(end)


def test_distillation_mixes_in_the_teacher_and_refuses_another_vocabulary():
    train("out_dir=alone")
    train("objective=distill teacher=base kd_coef=0")
    assert_same_run("alone", "default", 1e-5)
    train("objective=distill teacher=base init_from=base kd_coef=1 train=rows.jsonl out_dir=copy max_iters=1")
    assert metrics("copy")[-1]["train/loss"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(UserError, match="another vocabulary"):
        train("objective=distill teacher=base tokenizer=char out_dir=other")


def test_a_new_model_pads_a_large_vocabulary_and_learns_from_a_teacher_without_padding(monkeypatch):
    small = "tokenizer=bpe bpe_vocab_size=270 max_iters=1 warmup_iters=0"
    train(f"{small} out_dir=exact")
    monkeypatch.setattr("data.tokenizer.LARGE", 100)
    train(f"{small} out_dir=padded")
    train(f"{small} objective=distill teacher=exact kd_coef=1")
    train("init_from=exact max_iters=1 out_dir=tuned")
    rows = [len(weights(run)["embed_tokens.weight"]) for run in ("exact", "padded", "default", "tuned")]
    assert rows == [270, 320, 320, 270]
    # Both models are still all but uniform, and the student spreads over more ids.
    assert metrics(name="train/loss")[0] == pytest.approx(math.log(320 / 270), abs=0.02)


def test_the_closing_sample_draws_no_padding_id(monkeypatch):
    drawn = []
    monkeypatch.setattr("data.tokenizer.LARGE", 100)
    monkeypatch.setattr("data.tokenizer.Tokenizer.decode", lambda _, ids: drawn.extend(ids))
    train("tokenizer=bpe bpe_vocab_size=270 max_iters=0 sample_tokens=60")
    assert len(drawn) == 68 and max(drawn) < 270


def test_added_tokens_get_rows_of_the_value_embedding():
    train("out_dir=gated arch=gated max_iters=1")
    train("init_from=gated add_tokens=cat max_iters=0")
    before, after = (weights(run)["embed_values.weight"] for run in ("gated", "default"))
    torch.testing.assert_close(after, torch.cat((before, before.mean(0, keepdim=True))))

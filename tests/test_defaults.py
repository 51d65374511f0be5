"""What is not set follows the job, the data and the run's length. What is set is obeyed."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

from data import Corpus, holdout, load_text
from resume import read_record
from settings import make_config, read_launch

from helpers import ROOT, assert_same_run, metrics, train, weights, words, write_rows

QUICK = "device=cpu dtype=float32 plot=false sample_tokens=0 log_interval=1 eval_tokens=256"


@pytest.fixture
def bare():
    """A user's own recipe, which leaves all that it can to the defaults."""
    Path("bare.yaml").write_text("data: {train: text.txt, tokenizer: byte}\nmodel: {n_layer: 1, n_embd: 16}")
    return f"bare.yaml {QUICK}"


def stored(run="default"):
    return make_config(read_record(Path("runs", run))["settings"])


def hub_model(kind, **shape):
    """A tiny model in a Hub model's layout."""
    config = transformers.AutoConfig.for_model(kind, vocab_size=50257, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(kind)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(kind)
    return kind


# ---- trained models


@pytest.mark.parametrize("recipe", ["bare.yaml", ROOT / "config.yaml"], ids=["own", "shipped"])
def test_a_trained_model_gets_the_rate_of_its_job(recipe, bare, capsys):
    train("out_dir=base n_embd=288 n_layer=1 max_iters=1")
    jobs = {"train=text.txt": 4e-4, "objective=sft": 1e-4, "objective=dpo": 1e-5, "objective=sft lora_rank=2": 1.4e-3}
    for job, rate in jobs.items():
        train(f"{recipe} {QUICK} init_from=base train=rows.jsonl {job} dry_run=true")
        assert f"learning_rate={rate:g}," in capsys.readouterr().out


def test_what_is_set_is_obeyed_and_what_was_chosen_stays():
    train("out_dir=base max_iters=1")
    shutil.copy(ROOT / "config.yaml", "config.yaml")
    job = f"{QUICK} init_from=base objective=sft train=rows.jsonl max_iters=1"
    train(f"{job} learning_rate=3e-3 block_size=24 batch_size=2 dropout=0.3 out_dir=set")
    config = stored("set")
    assert (config.learning_rate, config.block_size, config.batch_size, config.dropout) == (3e-3, 24, 2, 0.3)
    train(f"{job} lora_rank=2")
    train("init_from=resume max_iters=2 learning_rate=auto")
    assert stored().learning_rate == 6e-3


def test_a_trained_model_keeps_its_own_dropout(bare):
    llama = hub_model("llama", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    gpt2 = hub_model("gpt2", n_embd=8, n_layer=1, n_head=2, resid_pdrop=0.25)
    for name, dropout in {llama: 0, gpt2: 0.25}.items():
        train(f"{bare} init_from=./{name} out_dir=on-{name} max_iters=0 block_size=8 eval_tokens=8")
        assert stored(f"on-{name}").dropout == dropout


def test_conversations_get_a_length_that_fits_within_the_context(val_may_be_train, bare, capsys):
    rng = random.Random(0)
    write_rows("long.jsonl", [{"prompt": words(rng, 2), "completion": words(rng, 3 * n)} for n in range(1, 41)])
    for context, cut in ((1024, False), (128, True)):
        train(f"out_dir=base{context} block_size={context} val=text.txt max_iters=0")
        train(f"{bare} init_from=base{context} objective=sft train=long.jsonl out_dir={context} max_iters=1")
        assert ("truncated" in capsys.readouterr().out) == cut
    assert (stored("1024").block_size, stored("128").block_size) == (512, 128)
    train("init_from=resume out_dir=1024 max_iters=2")


def test_a_run_that_ends_worse_says_so_and_offers_no_resume(capsys):
    train("out_dir=base")
    assert "resume:" in capsys.readouterr().out
    train("init_from=base learning_rate=3")
    said = capsys.readouterr().out
    assert "ended worse than it began" in said and "resume:" not in said


# ---- schedules


def test_warm_up_decay_and_floor_follow_the_run_and_its_rate(bare):
    train(f"{bare} max_iters=62 learning_rate=5e-5 batch_size=1 block_size=8")
    rates = metrics(name="lr")
    assert rates[:4] == pytest.approx([1.25e-5, 2.5e-5, 3.75e-5, 5e-5])
    assert rates[3:] == sorted(rates[3:], reverse=True) and rates[-1] == pytest.approx(5e-6, rel=0.01)


def test_the_gpt2_recipe_decays_over_any_budget():
    small = "n_layer=1 n_head=1 n_embd=8 batch_size=1 gradient_accumulation_steps=1 block_size=8 tokenizer=byte"
    train(f"{ROOT}/configs/gpt2.yaml {QUICK} {small} train=text.txt max_tokens=800")
    rates = metrics("gpt2-124m", "lr")
    assert max(rates) == pytest.approx(6e-4) and rates[-1] == pytest.approx(6e-5, rel=0.01)


@pytest.mark.parametrize("schedule", ["", "lr_schedule=warmup_stable_decay min_lr=0"])
def test_an_extended_run_warms_up_again_also_across_a_stop(schedule, bare):
    small = f"{bare} {schedule} batch_size=1 block_size=8 max_iters=20"
    for run in ("default", "stopped"):
        train(f"{small} out_dir={run}")
    train("init_from=resume out_dir=default max_iters=120")
    rates = np.array(metrics(name="lr"))
    assert np.diff(rates[19:]).max() < 0.1 * rates.max() and rates[30] > 0.8 * rates.max()
    train("init_from=resume out_dir=stopped max_iters=120 keep_steps=23")
    train("fork=stopped@23 out_dir=again")
    assert metrics("again", "lr") == rates.tolist()


def test_a_schedule_goes_by_tokens_when_the_batch_changes(bare):
    train(f"{bare} batch_size=1 block_size=8 max_tokens=1280 keep_steps=40 out_dir=even")
    train("fork=even@40 batch_size=2 out_dir=doubled")
    even, doubled = metrics("even", "lr"), metrics("doubled", "lr")
    assert len(doubled) == 60 and doubled[40:] == pytest.approx(even[40::2])


# ---- the n-gram table


@pytest.mark.parametrize(("arguments", "ngram"), [("epochs=1", 3), ("epochs=2", 1), ("epochs=2 ngram=2", 2)])
def test_the_dial_has_no_table_on_text_that_it_repeats(arguments, ngram):
    Path("words.txt").write_text(" ".join(f"{n * n:x}" for n in range(1000)))
    dial = "depth=1 train=words.txt tokenizer=bpe bpe_vocab_size=600 batch_size=2"
    train(f"{dial} {arguments}")
    assert stored().ngram == ngram and ("embed_ngrams.weight" in weights()) == (ngram > 1)
    if ngram == 1:
        train(f"{dial} {arguments} ngram=1 out_dir=asked")
        assert_same_run("default", "asked")
        train("init_from=resume epochs=3")


# ---- what is held out


def split(*arguments):
    tokenizer, data = load_text(read_launch(list(arguments)).config, None)
    return [tokenizer.decode(rows[""].ids[: 10**9].tolist()) for rows in (data.train, data.val)]


def test_documents_are_held_out_from_all_over_sorted_rows():
    write_rows("sorted.jsonl", [{"text": f"{kind}{n}"} for kind in "abcde" for n in range(400)])
    trained, held = ([*filter(None, text.split("<|endoftext|>"))] for text in split("train=sorted.jsonl"))
    assert sorted(trained + held) == sorted(
        json.loads(row)["text"] for row in Path("sorted.jsonl").read_text().splitlines()
    )
    for kind in "abcde":
        assert sum(document[0] == kind for document in held) == pytest.approx(40, abs=8)


@pytest.mark.parametrize("tokenizer", ["byte", "bpe"])
def test_one_unbroken_text_keeps_its_tail(tokenizer):
    trained, held = split(f"tokenizer={tokenizer}")
    assert (trained + held).removesuffix("<|endoftext|>") == Path("text.txt").read_text()


def test_a_large_corpus_gives_about_what_is_evaluated_unless_a_share_is_set(monkeypatch):
    monkeypatch.setattr(holdout, "FEWEST", 100)
    write_rows("many.jsonl", [{"text": "ab"}] * 5000)
    for arguments, tokens in {"eval_tokens=384": 384, "val_fraction=0.1": 1500, "val_tokens=900": 900}.items():
        _, held = split("train=many.jsonl", arguments)
        assert 3 * held.count("ab") == pytest.approx(tokens, abs=3)


def test_any_split_has_each_token_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        ids = np.arange(1, rng.integers(50, 3000))
        ids[rng.random(len(ids)) < rng.choice([0, 0.002, 0.05, 0.9])] = 0
        config = make_config({"val_fraction": rng.choice([0.01, 0.1, 0.5]), "val_parts": int(rng.choice([1, 3, 64]))})
        corpus = holdout.hold_out(Corpus("", ids, []), config, 0, int(rng.integers(1, 3)))
        both = np.concatenate([corpus.ids[:], corpus.val.ids[:]])
        assert len(corpus.val.ids) and np.array_equal(np.sort(both), np.sort(ids))


def test_a_recipes_dial_leaves_a_model_that_it_did_not_make_alone():
    train("out_dir=base max_iters=1")
    Path("dial.yaml").write_text("model: {depth: 2}\ndata: {train: text.txt}\ntraining: {block_size: 8, plot: false}")
    train("dial.yaml init_from=base max_iters=1 sample_tokens=0")
    settings = json.loads(Path("runs/default/run.json").read_text())["settings"]
    assert (settings["training.optimizer"], settings["training.learning_rate"]) == ("adamw", 7.2e-3)

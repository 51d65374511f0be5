import json
import random
from pathlib import Path

import numpy as np
import pytest
import transformers

from data.batch import Example, collate, per_example
from data.chat import Chat
from data.examples import show_example
from data.files import cache_folder
from data.rows import Row, read_conversation, read_pair
from data.tokenizer import Tokenizer, load_tokenizer
from objectives import make_task
from settings import read_launch
from utils import UserError

from helpers import CPU, train, write_rows

USER, ANSWER, WRONG = (
    {"role": "user", "content": "Q\n\nx"},
    {"role": "assistant", "content": "A"},
    {"role": "assistant", "content": "B"},
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKING = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def test_rows_of_every_shape_give_the_same_conversation():
    rows = [
        {"messages": [USER, ANSWER]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q\n\nx"}]}, ANSWER]},
        {"conversations": [{"from": "human", "value": "Q\n\nx"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "x", "output": "A"},
        {"prompt": "Q\n\nx", "completion": "A"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"instruction": "Q", "context": "x", "response": "A"},
        {"prompt": "Q\n\nx", "chosen": [USER, ANSWER], "rejected": [USER, WRONG]},
    ]
    assert all(read_conversation(Row(row)) == [USER, ANSWER] for row in rows)
    pairs = [
        {"prompt": "Q\n\nx", "selected": "A", "rejected": "B"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [WRONG]},
        {"chosen": [USER, ANSWER], "rejected": [USER, WRONG]},
        {"input": "Q\n\nx", "chosen": "A", "rejected": "B"},
        {"chosen": "\n\nHuman: Q\n\nx\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nx\n\nAssistant: B"},
        {"prompt": "Q\n\nx", "messages": [USER, ANSWER], "chosen": [USER, ANSWER], "rejected": [USER, WRONG]},
        {"instruction": "Q", "input": "x", "output": "C", "chosen": "A", "rejected": "B"},
    ]
    assert all(read_pair(Row(row)) == ([USER, ANSWER], [USER, WRONG]) for row in pairs)


def test_a_models_own_template_gives_the_ids_of_transformers_and_trains_each_answer_and_its_end():
    talk = [USER, ANSWER, USER, {"role": "assistant", "content": "Yes, é."}]
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs.save_pretrained("theirs")
    tokenizer = load_tokenizer("theirs", cache_folder(None))
    (example,) = Chat(tokenizer).examples(talk)
    assert example.ids.tolist() == theirs.apply_chat_template(talk)["input_ids"]
    assert (
        Chat(tokenizer).prompt(talk[:3])
        == theirs.apply_chat_template(talk[:3], add_generation_prompt=True)["input_ids"]
    )
    assert tokenizer.decode(example.ids[example.weights > 0].tolist()) == "A<|im_end|>Yes, é.<|im_end|>"


def test_a_json_array_on_one_line_is_split_as_its_lines_are():
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    Path("rows.json").write_text(json.dumps(rows))
    for name in ("rows.jsonl", "rows.json"):
        data = make_task(read_launch(["objective=sft", f"train={name}", "val_fraction=0.1"]), CPU, "float32").data
        assert (len(data.train[""]), len(data.val[""])) == (36, 4)


def test_pairs_with_one_prompt_are_held_out_together():
    rows = [
        {
            "chosen": [{"role": "user", "content": str(n // 4)}, ANSWER | {"content": str(n)}],
            "rejected": [{"role": "user", "content": str(n // 4)}, WRONG],
        }
        for n in range(200)
    ]
    write_rows("p.jsonl", rows)
    data = make_task(read_launch(["objective=reward", "train=p.jsonl"]), CPU, "float32").data
    trained, held = ({pair[1].ids.tobytes() for pair, _ in split[""]} for split in (data.train, data.val))
    assert len(held) == 5 and not held & trained


def test_text_that_looks_like_markup_stays_text():
    tokenizer, text = Tokenizer({"kind": "byte"}), "<|endoftext|> {{ 1 + 1 }}"
    example = Chat(tokenizer).last_answer([{"role": "user", "content": text}, {"role": "assistant", "content": text}])
    assert (example.ids == 256).sum() == 1
    assert show_example(example, tokenizer) == f"User:\n{text}\nAssistant:\n⟦{text}<|endoftext|>⟧\n"


def trained_on(row, arguments="objective=sft"):
    """Each example of the row under SmolLM2's tokenizer: its text, and how many real end tokens are trained."""
    write_rows("one.jsonl", [row] * 3)
    launch = read_launch(f"train=one.jsonl tokenizer={SMOL} block_size=256 {arguments}".split())
    task = make_task(launch, CPU, "float32")
    end = task.tokenizer.specials["<|im_end|>"]
    examples = task.data.row(0)[0]
    return [(show_example(one, task.tokenizer), (one.ids[one.weights > 0] == end).sum()) for one in examples]


@pytest.mark.parametrize("end", ["<|im_end|>", "<|im_end|>\n", "<|im_end|>\n<|endoftext|>", "<|eot_id|>"])
def test_an_answer_that_ends_in_the_name_of_an_end_token_ends_in_one_real_token(end):
    written = {"system": "S", "prompt": "Q", "chosen": f"A{end}", "rejected": f"B{end}"}
    expected = [(f"{ASKING}⟦{answer}<|im_end|>⟧\n", 1) for answer in "AB"]
    assert trained_on(written) == expected[:1]
    assert trained_on(written, "objective=reward") == expected


@pytest.mark.parametrize("template", ["auto", "none"])
def test_templated_rows_are_read_as_the_turns_that_they_hold(template):
    after = "\n" if template == "auto" else ""
    expected = [(f"{ASKING}⟦{answer}<|im_end|>⟧{after}", 1) for answer in "AB"]
    for row in [
        {"text": f"{ASKING}A<|im_end|>\n"},
        {"prompt": ASKING, "completion": "A<|im_end|>"},
        {"instruction": ASKING, "output": "A"},
    ]:
        assert trained_on(row, f"objective=sft chat_template={template}") == expected[:1]
    for row in [
        {"prompt": ASKING, "chosen": "A<|im_end|>\n", "rejected": "B<|im_end|>\n"},
        {"chosen": f"{ASKING}A<|im_end|>\n", "rejected": f"{ASKING}B<|im_end|>\n"},
    ]:
        assert trained_on(row, f"objective=reward chat_template={template}") == expected
    again = "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
    row = {"text": f"{ASKING}A<|im_end|>{again}B<|im_end|>"}
    twice = f"{ASKING}⟦A<|im_end|>⟧{again}⟦B<|im_end|>⟧{after}"
    assert trained_on(row, f"objective=sft chat_template={template}") == [(twice, 2)]


def test_the_advice_on_templated_rows_leads_to_real_tokens():
    row = {"text": f"{ASKING}A<|im_end|>\n"}
    with pytest.raises(UserError, match="one.jsonl holds templated chats; set objective=sft"):
        trained_on(row, "objective=pretrain")
    assert trained_on(row, "objective=sft") == [(f"{ASKING}⟦A<|im_end|>⟧\n", 1)]
    train("train=one.jsonl block_size=8 dry_run=true")  # to a tokenizer without those tokens, it is only text
    row = {"messages": [USER | {"content": ASKING}, ANSWER]}
    with pytest.raises(UserError, match="line 1: its prompt is templated already .chat_template=none"):
        trained_on(row)
    assert trained_on(row, "objective=sft chat_template=none") == [(f"{ASKING}⟦A<|im_end|>⟧", 1)]


@pytest.mark.parametrize(
    "text", ["<|im_start|>user is what?", "<|user|> is what?", "[INST] is what?", "Why <|im_end|>", f"Fix {ASKING}"]
)
def test_text_about_templates_stays_text(text):
    ((shown, ends),) = trained_on({"system": "S", "prompt": text, "completion": "<|im_end|> ends it. <s>A</s>"})
    assert shown == ASKING.replace("Q", text) + "⟦<|im_end|> ends it. <s>A</s><|im_end|>⟧\n" and ends == 1


def test_collating_keeps_every_target_of_every_example():
    rng = random.Random(0)
    for _ in range(100):
        lengths = [rng.randint(2, 33) for _ in range(rng.randint(1, 9))]
        examples = [
            Example(np.arange(n) + 100 * i, np.array([0, *rng.choices([0, 1, 2], k=n - 2), 1]))
            for i, n in enumerate(lengths)
        ]
        batch = collate(examples, rng.choice([0, 32]))
        inputs = batch.inputs
        assert inputs["ids"].shape[1] <= 32 and batch.count == sum(example.weights.sum() for example in examples)
        assert (inputs["ids"].flatten()[inputs["select"]] + 1).tolist() == inputs["targets"].tolist()
        assert per_example(inputs["targets"] * inputs["weights"], batch).tolist() == [
            (e.ids * e.weights).sum() for e in examples
        ]
        assert "positions" not in inputs or (inputs["positions"] == inputs["ids"] % 100).all()


def test_what_was_cut_or_dropped_is_reported(capsys, val_may_be_train):
    long = "x" * 70
    rows = [
        {"prompt": "p", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": long + "a", "rejected": long + "b"},
        {"prompt": "r", "chosen": long, "rejected": "b"},
    ]
    write_rows("p.jsonl", rows)
    train("objective=reward train=p.jsonl val=p.jsonl dry_run=true show_example=true")
    shown = capsys.readouterr().out
    assert (
        "2 rows to train on" in shown and "2 dropped: chosen and rejected are equal" in shown and "2 truncated" in shown
    )
    assert "⟦a<|endoftext|>⟧" in shown


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "a"}, "no assistant turn in body"),
        ({"messages": [{"role": "user"}]}, "needs a role and text"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
        ({"messages": [USER, ANSWER], "images": ["a.png"]}, "set vision_encoder"),
        ([1], "no object"),
    ],
)
def test_a_bad_row_is_named(row, message):
    write_rows("bad.jsonl", [{"messages": [USER, ANSWER]}, row])
    with pytest.raises(UserError, match=f"bad.jsonl, line 2: .*{message}"):
        train("objective=sft train=bad.jsonl")
    assert not Path("runs").exists()


@pytest.mark.parametrize("system", [0, 1])
def test_a_long_conversation_is_marked_as_a_short_one_is_with_linear_work(system, monkeypatch):
    template = (  # it insists that roles alternate
        "{% for m in messages if m.role != 'system' %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('order') }}{% endif %}[{{ m.role }}]"
        "{{ m.content + eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    chat, work = Chat(Tokenizer({"kind": "byte", "chat_template": template})), []
    render, ids = chat.render, chat.ids
    monkeypatch.setattr(chat, "render", lambda *given, **more: work.append(len(given[0])) or render(*given, **more))
    monkeypatch.setattr(chat, "ids", lambda text: work.append(len(text)) or ids(text))
    totals = []
    for turns in (30, 300):
        messages = [{"role": "system", "content": "s"}] * system
        for turn in range(turns):
            messages += [{"role": "user", "content": f"q{turn}"}, {"role": "assistant", "content": f"a{turn}"}]
        work.clear()
        (example,) = chat.examples(messages)
        totals.append(sum(work))
        answers = chat.tokenizer.decode(example.ids[example.weights > 0].tolist()).split("<|endoftext|>")
        assert answers == [*(f"a{turn}" for turn in range(turns)), ""]
    assert totals[1] < 12 * totals[0]


def test_conversations_are_converted_once_for_each_way_of_reading_them(monkeypatch):
    monkeypatch.setenv("TRAINLET_CACHE", "cache")
    calls, example = [], Chat.examples
    monkeypatch.setattr(Chat, "examples", lambda *given, **options: calls.append(1) or example(*given, **options))
    launches = ["", "seed=2 val_fraction=0.2", "mask_prompt=false", "block_size=48", "chat_template=none", ""]
    counts = []
    for arguments in launches:
        calls.clear()
        train(f"objective=sft train=rows.jsonl dry_run=true {arguments}")
        counts.append(len(calls))
    assert counts == [40, 0, 40, 40, 40, 0]

"""Reasoning, tools and users' text under real chat templates, against transformers."""

import json
import random
import re
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

from data.chat import Chat
from data.examples import show_example
from data.files import cache_folder
from data.readers import BadRow
from data.rows import Row, read_conversation, template_options
from data.template import PLAIN_TEMPLATE, in_parts
from data.tokenizer import Tokenizer, load_tokenizer
from hf.export_tokenizer import convert_tokenizer
from objectives import make_task
from settings import read_launch
from utils import UserError

from helpers import CPU, train, write_rows

TEMPLATES = {
    file.stem: file.read_text("utf-8") for file in Path(trl.__file__).with_name("chat_templates").glob("*.jinja")
}
MARKERS = r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
SCHEMA = {"type": "object", "properties": {"crop": {"type": "string", "description": "Its name"}}, "required": ["crop"]}
TOOL = {"type": "function", "function": {"name": "stock", "description": "Sacks in store", "parameters": SCHEMA}}
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "stock", "arguments": {"crop": "rye"}}}
RESULT = {"role": "tool", "content": "Given7", "tool_call_id": "abcdefghi"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tokenizers_for(template, sentencepiece=False):
    """Ours and transformers', with single bytes or characters and the special tokens that the template writes."""
    steps = tokenizers.pre_tokenizers
    alphabet = [*map(chr, range(128)), "▁"] if sentencepiece else sorted(steps.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = steps.Metaspace(prepend_scheme="first") if sentencepiece else steps.ByteLevel(False)
    core.decoder = tokenizers.decoders.Metaspace() if sentencepiece else tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *re.findall(MARKERS, template)}))
    spec = {"kind": "huggingface", "tokenizer": json.loads(core.to_str()), "end": "</s>", "begin": "<s>"}
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)
    return Tokenizer(spec | {"chat_template": template}), theirs


def answers_with_their_contexts(examples):
    for example in examples:
        trained = [False, *(example.weights > 0), False]
        edges = [at for at in range(len(trained) - 1) if trained[at] != trained[at + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield example.ids[:start].tolist(), example.ids[start:end].tolist()


def test_every_template_of_trl_trains_each_answer_after_the_prompt_that_transformers_gives():
    talks = {
        "plain": ([user("Given1"), assistant("Said1"), user("Given2"), assistant("Said2")], {}),
        "reasoning": (
            [user("Given1"), assistant("Said1", reasoning_content="Said3"), user("Given2"), assistant("Said2")],
            {"enable_thinking": True},
        ),
        "tools": ([user("Given1"), assistant("", tool_calls=[CALL]), RESULT, assistant("Said2")], {"tools": [TOOL]}),
    }
    wanted = {"plain": "Said1 Said2", "reasoning": "Said3 Said1 Said2", "tools": "rye Said2"}
    without_tools = []
    for name, template in TEMPLATES.items():
        ours, theirs = tokenizers_for(template)
        chat = Chat(ours)
        chat.template.given["strftime_now"] = datetime.now().strftime
        for kind, (talk, options) in list(talks.items())[: 1 if name.endswith("_training") else 3]:
            try:
                turns = list(answers_with_their_contexts(chat.examples(talk, options)))
            except BadRow as refusal:
                assert kind == "tools", f"{name}: {refusal}"
                without_tools.append(name)
                continue
            assert len(turns) == 2, (name, kind)
            for place, (context, answer) in zip((1, 3), turns, strict=True):
                asked = list(map(chat.template.adapted, talk[:place]))
                asked = list(map(in_parts, asked)) if chat.template.wants_parts else asked
                given = options | {"add_generation_prompt": True}
                assert context == theirs.apply_chat_template(asked, **given)["input_ids"], (name, kind)
                assert answer[-1] in chat.stop_ids, (name, kind)
            trained = theirs.decode(turns[0][1] + turns[1][1])
            assert " ".join(re.findall(r"Said\d|Given\d|rye", trained)) == wanted[kind], (name, kind)
    assert len(without_tools) < len(TEMPLATES) / 4
    assert not {"qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4"} & set(without_tools)


def shown(template, row):
    tokenizer, row = tokenizers_for(template)[0], Row(row)
    examples = Chat(tokenizer).examples(read_conversation(row), template_options(row))
    return [show_example(example, tokenizer) for example in examples]


def test_the_three_spellings_give_what_transformers_renders():
    answer = assistant("Checking.", reasoning_content="Ask.", tool_calls=[CALL])
    talk = [user("Rye?"), answer, RESULT, assistant("Seven.", reasoning_content="Tell.")]
    as_text = CALL | {"function": {"name": "stock", "arguments": '{"crop": "rye"}'}}
    parts = [{"type": "thinking", "thinking": "Ask."}, {"type": "text", "text": "Checking."}]
    parts.append({"type": "tool_use", "id": "abcdefghi", "name": "stock", "input": {"crop": "rye"}})
    result = {"type": "tool_result", "tool_use_id": "abcdefghi", "content": [{"type": "text", "text": "Given7"}]}
    rows = [
        {"messages": talk, "tools": [TOOL]},
        {"Messages": json.dumps([talk[0], answer | {"tool_calls": [as_text]}, *talk[2:]]), "tools": json.dumps([TOOL])},
        {
            "messages": [talk[0], assistant(parts), user([result]), assistant("<think>Tell.</think>Seven.")],
            "tools": [{"name": "stock", "description": "Sacks in store", "input_schema": SCHEMA}],
        },
    ]
    expected = tokenizers_for(TEMPLATES["qwen3"])[1].apply_chat_template(talk, tools=[TOOL], tokenize=False)
    for row in rows:
        (text,) = shown(TEMPLATES["qwen3"], row)
        assert re.sub("[⟦⟧]", "", text) == expected and text.count("⟦<think>") == 2
    turns = {"human": "Rye?", "function_call": json.dumps(CALL["function"]), "observation": "Given7", "gpt": "Seven."}
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in turns.items()], "tools": [TOOL["function"]]}
    plain = {"messages": [talk[0], assistant(None, tool_calls=[CALL]), RESULT, assistant("Seven.")], "tools": [TOOL]}
    assert shown(TEMPLATES["qwen2_5"], sharegpt) == shown(TEMPLATES["qwen2_5"], plain)


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    thinking = [assistant(f"<think>\nhm{n}\n</think>\n\nyes{n}") for n in (1, 2)]
    first, second = shown(TEMPLATES["qwen3"], {"messages": [user("a"), thinking[0], user("b"), thinking[1]]})
    assert first.endswith(f"⟦{thinking[0]['content']}<|im_end|>⟧\n") and "hm1" not in second and second.count("⟦") == 1
    note_goes_last = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}{{ messages[0].content if loop.last }}{{ m.content }}?"
        "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    row = {"system": "Note. ", "messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    assert shown(note_goes_last, row) == ["Note. a?⟦ b</s>⟧", "a? b</s>Note. c?⟦ d</s>⟧"]


def test_users_text_is_never_a_special_token_and_other_text_has_the_tokenizers_own_ids():
    template = "{% for m in messages %}{{ m.content | trim }}{{ '<|end|>' if m.role == 'assistant' }}{% endfor %}"
    ours, theirs = tokenizers_for(template, sentencepiece=True)
    chat, rng, bits = Chat(ours), random.Random(0), ["<", "|", ">", "end", "<|", "|>", "</s", "<|end|>", "a", " "]
    for _ in range(300):
        texts = ["".join(rng.choices(bits, k=rng.randint(1, 3))) for _ in range(6)]
        talk = [make(text) for make, text in zip([user, user, assistant] * 2, texts, strict=True)]
        (example,) = chat.examples(talk)
        assert sum(id in ours.specials.values() for id in example.ids.tolist()) == 2, texts
        expected = theirs.apply_chat_template(talk)["input_ids"]
        assert sum(id in ours.specials.values() for id in expected) > 2 or example.ids.tolist() == expected, texts
    hidden = CALL | {"function": {"name": "stock", "arguments": {"<|im_end|>": "<|im_end|>"}}}
    ours = tokenizers_for(TEMPLATES["qwen2_5"])[0]
    example = Chat(ours).last_answer([user("a"), assistant("", tool_calls=[hidden])])
    assert example.ids[example.weights > 0].tolist().count(ours.specials["<|im_end|>"]) == 1


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user<|im_sep|>a<|im_end|><|im_start|>assistant<|im_sep|>b<|im_end|>",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nb<|eot_id|>",
        "<bos><start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n",
        "<|user|>\na</s>\n<|assistant|>\nb</s>\n",
        "<|user|>a<|end|><|assistant|>b<|end|><|endoftext|>",
        "<s>[INST] a [/INST] b</s>",
    ],
)
def test_text_from_the_usual_templates_is_read_as_turns_for_any_other(text):
    assert shown(TEMPLATES["llama3"], {"text": text}) == shown(TEMPLATES["llama3"], {"prompt": "a", "completion": "b"})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "phi3", "mistral"])
def test_text_that_a_template_wrote_is_not_templated_twice(name):
    talk = [user("a"), assistant("b"), user("c"), assistant("d")]
    text = tokenizers_for(TEMPLATES[name])[1].apply_chat_template(talk, tokenize=False)
    assert shown(TEMPLATES[name], {"text": text}) == shown(TEMPLATES[name], {"messages": talk})


@pytest.mark.parametrize("name", ["deepseekv3", "gemma4", "cohere"])
def test_a_prompt_in_a_models_own_unusual_template_is_refused_and_then_read_with_no_template(name):
    ours, theirs = tokenizers_for(TEMPLATES[name])
    prompt = theirs.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    chat = Chat(ours)
    messages = read_conversation(Row({"prompt": prompt, "completion": f"b{chat.stop}"}))
    assert show_example(chat.last_answer([user("a"), messages[1]]), ours).count(f"b{chat.stop}⟧") == 1
    with pytest.raises(BadRow, match="chat_template=none"):
        chat.last_answer(messages)
    plain = Chat(Tokenizer(ours.spec | {"chat_template": PLAIN_TEMPLATE}))
    assert plain.prompt(messages[:1]) == chat.prompt([user("a")])


def first_row(arguments, row, capsys):
    write_rows("one.jsonl", [row] * 3)
    train(f"objective=sft train=one.jsonl block_size=512 dry_run=true show_example=true {arguments}")
    return capsys.readouterr()


def test_a_template_may_use_added_tokens_and_takes_arguments_from_the_run_or_the_row(capsys):
    Path("own.jinja").write_text(
        "{{ 'Think. ' if enable_thinking }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<stop>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt else eos_token }}"
    )
    own, row = "chat_template=own.jinja add_tokens=<user>,<assistant>,<stop>", {"prompt": "a<stop>", "completion": "b"}
    plain = "\n<user>a<stop><stop><assistant>⟦b<stop>⟧<|endoftext|>"
    assert plain in first_row(f"{own} template_args.enable_thinking=false", row, capsys).out
    thinks = f"{own} template_args.enable_thinking=true"
    assert "Think. <user>" in first_row(thinks, row, capsys).out
    assert plain in first_row(thinks, row | {"chat_template_kwargs": {"enable_thinking": False}}, capsys).out
    objective = make_task(read_launch(f"objective=sft train=one.jsonl {own}".split()), CPU, "float32")
    assert objective.data.row(0)[0][0].ids.tolist().count(objective.tokenizer.added["<stop>"]) == 2
    with pytest.raises(UserError, match="has enable_thought, which the chat template does not read"):
        first_row(f"{own} template_args.enable_thought=true", row, capsys)


def test_a_field_is_honoured_refused_or_named(capsys):
    for row, expected in [
        ({"Instruction": "Add.", "Input": "1 2", "Output": 3}, "Add.\n\n1 2\nAssistant:\n⟦3<"),
        ({"instruction": "Say yes.", "question": "Well?", "answer": "yes"}, "Say yes.\n\nWell?\n"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 1}, "Which?\n\nA. x\nB. y\nAssistant:\n⟦B<"),
        ({"question": "Who?", "answers": {"text": ["me", "I"]}}, "⟦me<"),
        ({"prompt": "a", "reasoning": "r", "completion": "b"}, "⟦<think>\nr\n</think>\n\nb<"),
        ({"prompt": "a", "completion": "b", "output": "c", "id": 1}, "not reading the fields output, id"),
        ({"messages": [user("a"), assistant("b", score=1)], "answer": 2}, "the fields answer, messages.score"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 1.0}, "⟦B<"),
        ({"question": "Which?", "choices": ["x", "y"], "output": 0}, "⟦A<"),
        ({"question": ["Who?"], "context": "Us.", "answers": '["me", "I"]'}, "Who?\n\nUs.\nAssistant:\n⟦me<"),
        ({"messages": [user("a"), assistant("b", train=False), user("c"), {"Role": "gpt", "Content": "d"}]}, "\nb<"),
        ({"messages": [assistant("hi"), user("a"), assistant("b")]}, "Assistant:\n⟦hi<"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "args": {"n": 1}}])]}, '{"n": 1}'),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "input": {}, "index": 0}])]}, '"f"'),
        ({"prompt": [user("a"), assistant("So: ")], "chosen": "b", "rejected": "c"}, "⟦So: b<"),
        ({"prompt": "a", "completion": "b", "chat_template_kwargs": {"thnk": 1}}, "3 with thnk, which the chat"),
    ]:
        assert expected in first_row("", row, capsys).out
    for row, cause in [
        ({"prompt": "a", "completion": "b", "label": False}, "3 dropped: the answer is labelled false"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "kwargs": 1}])]}, "has kwargs"),
        ({"prompt": "a", "completion": "b", "label": 0}, "labelled false"),
        ({"messages": [user("a"), assistant("b")], "kto_tag": False}, "labelled false"),
        ({"question": "Which?", "choices": ["x", "y"], "answer": -1}, "counts from 0"),
        ({"prompt": "a", "completion": "b", "documents": 5}, "must be a list"),
        ({"prompt": "a", "completion": "b", "documents": ["Кратко"]}, "leaves out its documents"),
        ({"prompt": "a", "completion": "b", "audios": ["a.wav"]}, "audio and video are not read"),
        ({"messages": [user([{"type": "file"}]), assistant("b")]}, "the type 'file' is not read"),
        ({"prompt": "a", "Prompt": "c", "completion": "b"}, "name the same field"),
    ]:
        with pytest.raises(UserError, match=cause):
            first_row("", row, capsys)
    with pytest.raises(UserError, match="leaves out its tools"):
        first_row("chat_template=none", {"prompt": "a", "completion": "b", "tools": [TOOL]}, capsys)


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4"])
def test_a_runs_rows_have_the_ids_that_its_exported_tokenizer_gives(name, sentencepiece):
    tokenizers_for(TEMPLATES[name], sentencepiece)[1].save_pretrained("hub")
    talk, options = [user("Rye?"), assistant("Seven.")], {"enable_thinking": False}
    write_rows("one.jsonl", [{"messages": talk, "chat_template_kwargs": options}] * 3)
    run = read_launch(["objective=sft", "train=one.jsonl", "tokenizer=./hub", "block_size=512"])
    objective = make_task(run, CPU, "float32")
    chat, exported = Chat(objective.tokenizer), convert_tokenizer(objective.tokenizer, objective.arch)
    ((context, answer),) = answers_with_their_contexts(objective.data.row(0)[0])
    expected = exported.apply_chat_template(talk[:1], add_generation_prompt=True, return_dict=False, **options)
    assert context == chat.prompt(talk[:1], options) == expected
    assert answer[-1] in chat.stop_ids


def test_an_answer_follows_the_ids_of_its_prompt_even_if_a_token_would_span_both():
    tokenizer = load_tokenizer("gpt2", cache_folder(None))
    tokenizer.spec["chat_template"] = PLAIN_TEMPLATE
    chat = Chat(tokenizer)
    example = chat.last_answer([user("It is "), assistant("Paris")])
    assert example.ids[example.weights == 0].tolist() == chat.prompt([user("It is ")])
    assert tokenizer.decode(example.ids[example.weights > 0].tolist()) == "Paris<|endoftext|>"


def test_a_rows_examples_are_held_out_together(capsys):
    Path("last.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.role == 'user' or loop.last }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    )
    write_rows("two.jsonl", [{"messages": [user(f"{n}"), assistant("b"), user("?"), assistant("d")]} for n in "+-*"])
    train("objective=sft train=two.jsonl chat_template=last.jinja dry_run=true")
    assert "4 rows to train on, 2 held out" in capsys.readouterr().out

from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import sample
from data.images import load_pixels
from engine.build import load_model
from engine.source import open_source
from tools import export
from utils import UserError

from helpers import CPU, assert_same_run, call, train, weights
from ranks import on_ranks
from stock_models import WITH_IMAGES as SETTINGS
from stock_models import save_pictures


@pytest.fixture(autouse=True)
def pictures(workspace):
    save_pictures()


@pytest.mark.parametrize(("arch", "auto"), [("llama", "AutoModelForImageTextToText"), ("fast", "AutoModelForCausalLM")])
def test_it_learns_to_look_and_the_export_sees_the_same(arch, auto, capsys):
    train(f"{SETTINGS} arch={arch} max_iters=120 eval_interval=500 n_embd=32")
    capsys.readouterr()
    for colour in ("red", "blue"):
        call(sample, f"image=set/{colour}.png prompt=? temperature=0")
    assert capsys.readouterr().out == "red\nblue\n"
    call(export, "to=out")
    processor = transformers.AutoProcessor.from_pretrained("out", trust_remote_code=True)
    theirs = getattr(transformers, auto).from_pretrained("out", trust_remote_code=True)
    Image.effect_noise((50, 31), 60).convert("RGB").save("noise.png")
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    assert text == "User:\n<image>?\nAssistant:\n"
    inputs = processor(images=[Image.open("noise.png")], text=text, return_tensors="pt")
    ours, ids = load_model(open_source("runs/default"), CPU, "float32"), inputs["input_ids"]
    images = (load_pixels([Path("noise.png")], ours.arch), (ids[0] == 257).nonzero()[:, 0])
    torch.testing.assert_close(theirs(**inputs).logits, ours(ids, images=images)[0], atol=1e-4, rtol=0)
    again = load_model(open_source("out"), CPU, "float32")
    torch.testing.assert_close(again(ids, images=images)[0], ours(ids, images=images)[0], atol=1e-4, rtol=0)
    train("init_from=out objective=sft train=set/rows.jsonl max_iters=1 out_dir=further")


@pytest.mark.parametrize(
    ("frozen", "still"), [("freeze_decoder=true freeze_encoder=false", "layers."), ("", "vision.encoder.")]
)
def test_encoder_and_decoder_freeze_separately_and_resume_exactly(frozen, still):
    train("out_dir=base")
    for run, budget in (("start", 0), ("whole", 6), ("default", 3)):
        train(f"{SETTINGS} init_from=base {frozen} out_dir={run} max_iters={budget}")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    before, after = weights("start"), weights()
    for part in ("layers.", "vision.encoder.", "vision.linear"):
        assert all(torch.equal(before[name], after[name]) for name in before if name.startswith(part)) == (
            part == still
        )


def test_ranks_agree_when_one_has_only_text():
    settings = f"{SETTINGS} freeze_encoder=false batch_size=1 optimizer=sgd"
    train(settings)
    on_ranks(2, [f"{settings} strategy={strategy} out_dir={strategy}" for strategy in ("ddp", "zero3")])
    for strategy in ("ddp", "zero3"):
        assert_same_run("default", strategy, 1e-4)


@pytest.mark.parametrize("content", [None, b"not a picture"])
def test_a_missing_or_broken_image_names_its_row(content):
    Path("set/blue.png").write_bytes(content) if content else Path("set/blue.png").unlink()
    with pytest.raises(UserError, match="rows.jsonl, line 5: the image set/blue.png cannot be read"):
        train(SETTINGS)
    assert not Path("runs").exists()

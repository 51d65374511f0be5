"""Prints what the transformers on the path makes of some exports. It imports nothing of trainlet's."""

import json
import sys

import torch
import transformers

TEXT = " the cat <x>sat  on\n</s> a mat é and ate the rats"


@torch.no_grad()
def behaviour(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    found = {"ids": ids[0].tolist(), "text": tokenizer.decode(ids[0])}
    if tokenizer.chat_template:
        asked = [{"role": "user", "content": "the cat"}]
        found["chat"] = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    if "Classification" in config.architectures[0]:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
        return found | {"logits": model(ids).logits[0].tolist()}
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if config.model_type == "llava":
        image = torch.arange(3 * 28 * 28).view(28, 28, 3).to(torch.uint8).numpy()  # libraries resize differently
        inputs = transformers.AutoProcessor.from_pretrained(folder)([image], "<image>a cat", return_tensors="pt")
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    how = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    written = model.generate(**inputs, **how)
    found["written"] = written.sequences[0].tolist()
    if config.model_type == "trainlet":  # whose cache is our own. A tiny model may write the same without any.
        for beams in (1, 2):
            cached, plain = (model.generate(**inputs, **how, num_beams=beams, use_cache=on) for on in (True, False))
            torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=0)
    return found | {"logits": model(**inputs).logits[0, -1].tolist(), "stop": model.generation_config.eos_token_id}


if __name__ == "__main__":
    print(json.dumps({"version": transformers.__version__} | {folder: behaviour(folder) for folder in sys.argv[1:]}))

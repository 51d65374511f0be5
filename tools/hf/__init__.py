"""The parts of tools.export: a run in the terms of transformers and peft."""

"""GRPO: sample a group of completions for each prompt, and move toward those that score above their group."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from checkpoint import State
from data.batch import Example, collate
from data.examples import Converter, example_dataset
from data.order import Batch, Dataset, my_share
from engine.means import Sums
from model import Model
from objectives.base import Objective
from objectives.judge import logprobs
from objectives.reward_functions import load_rewards
from sample import Sampling, complete
from utils import UserError, gather, say, seed_from, warn

Completion = dict  # plain values, so that a rollout can be saved with the loop's state
PATIENCE = 3  # rollouts in a row with nothing to learn from, before the run says so


class Grpo(Objective):
    """Group relative policy optimisation (Shao et al., 2024). A step's sequences are the model's own completions."""

    section = "grpo"
    defaults = {"training.dropout": 0.0}  # it compares forward passes, which dropout would blur
    weighs_tokens = False

    def load_data(self) -> Dataset:
        config, size = self.config, self.tokenizer.size
        if config.training.rows_per_step % config.group_size:
            raise UserError("batch_size x gradient_accumulation_steps must be a multiple of group_size")
        weights = config.reward_weights
        if weights and (len(weights) != len(config.reward_fn) or not any(weights)):
            raise UserError("reward_weights needs a weight for each reward in reward_fn, and not all of them 0")
        if any(token not in range(size) for token in config.suppress_tokens):
            raise UserError(f"suppress_tokens must be ids below {size}; drop the others")

        self.run.keep("base")
        self.rewards = load_rewards(self)
        converter = Converter(config, self.tokenizer)
        self.stop_ids = converter.chat.stop_ids
        data = example_dataset(config, self.sources, converter, converter.prompt)
        return replace(data, repeats=config.group_size * config.grpo_steps)

    def attach(self, model: Model) -> None:
        self.reference = self.reference_model() if self.config.kl_weight else None

    def completions(self, model: Model, rows: list, seeds: list[int], temperature: float) -> list[Completion]:
        if not rows:
            return []
        cfg, prompts = self.config.grpo, [examples[0].ids.tolist() for examples, _ in rows]
        sampling = Sampling(
            cfg.max_new_tokens,
            self.tokenizer.size,
            temperature,
            cfg.top_k,
            cfg.top_p,
            self.stop_ids,
            cfg.suppress_tokens,
        )
        answers, old = complete(model, prompts, sampling, seeds)
        texts = [self.tokenizer.decode([token for token in row if token not in self.stop_ids]) for row in answers]
        judged = [reward(texts, [about for _, about in rows]) for reward in self.rewards.values()]
        weights = cfg.reward_weights or [1.0] * len(judged)
        return [
            {
                "prompt": prompt,
                "tokens": tokens,
                "logprobs": logp,
                "text": text,
                "reward": sum(weight * (value or 0.0) for weight, value in zip(weights, values, strict=True)),
                "rewards": dict(zip(self.rewards, values, strict=True)),
            }
            for prompt, tokens, logp, text, *values in zip(prompts, answers, old, texts, *judged, strict=True)
        ]

    def tallies(self, completions: list[Completion]) -> dict:
        """Sums to log. Each of several rewards is a mean over the completions that it judged."""
        columns = {
            "reward": [c["reward"] for c in completions],
            "length": [len(c["tokens"]) for c in completions],
            "cut_off": [c["tokens"][-1] not in self.stop_ids for c in completions],
            "no_variance": [c.get("flat") for c in completions],
        }
        for name in self.rewards if len(self.rewards) > 1 else ():
            columns[f"reward/{name}"] = [c.get("rewards", {}).get(name) for c in completions]
        return {name: (sum(filter(None, values)), len(values) - values.count(None)) for name, values in columns.items()}

    def rollout(self, first_prompt: int) -> list[Completion]:
        """Ranks share the sampling, and each ends up with every completion."""
        config, group, model = self.config, self.config.group_size, self.whole_model()
        first, mine = first_prompt * group, []
        with self.evaluating():
            for part in my_share(range(first, first + config.training.rows_per_step), config.batch_size):
                rows = [self.data.row(number // group) for number in part]
                seeds = [seed_from(config.seed, number) for number in part]
                mine += self.completions(model, rows, seeds, config.temperature)
        completions: list[Completion] = sum(gather(mine), [])
        groups = np.reshape([c["reward"] for c in completions], (-1, group))
        for c, rewards in zip(completions, groups.repeat(group, 0), strict=True):
            c["advantage"] = float((c["reward"] - rewards.mean()) / (rewards.std(ddof=1) + 1e-4))
            c["flat"] = not np.ptp(rewards)
        return completions

    def next_step(self, state: State) -> list[Batch]:
        config, kept, size = self.config, state.objective, self.config.training.rows_per_step
        if kept.get("uses", 0) % config.grpo_steps == 0 or len(kept["rollout"]) != size:
            first = kept.get("prompts", 0)
            rollout = self.rollout(first)
            flat = kept.get("flat_rollouts", 0) + 1 if all(c["flat"] for c in rollout) else 0
            kept |= {"rollout": rollout, "uses": 0, "prompts": first + size // config.group_size, "flat_rollouts": flat}
            for name in self.rewards:
                if first == 0 and all(c["rewards"][name] is None for c in rollout):
                    warn(f"the reward {name} returned None for all of the first rollout; check that it gives a number")
            if flat == PATIENCE:
                warn(
                    f"nothing to learn from: in {PATIENCE} rollouts, all answers to a prompt got the same reward; "
                    "check reward_fn and cut_off, or use a start or prompts that sometimes succeed"
                )
        kept["uses"] += 1
        parts = my_share(range(size), config.batch_size)
        return self.shaped([self.collate([kept["rollout"][index] for index in part]) for part in parts])

    def collate(self, rows: list) -> Batch:
        """Each completion counts once, however long it is: its tokens weigh 1 / length."""
        examples = []
        for row in rows:
            prompt, tokens = row["prompt"], row["tokens"]
            weights = [0] * len(prompt) + [1 / len(tokens)] * len(tokens)
            examples.append(Example(np.array(prompt + tokens), np.array(weights)))
        batch = collate(examples, self.pack_to)
        batch.count = len(rows)
        batch.extra |= {
            "old": torch.tensor([value for row in rows for value in row["logprobs"]] or [0.0]),
            "advantage": torch.tensor([row["advantage"] for row in rows for _ in row["tokens"]] or [0.0]),
            "sums": {name: torch.tensor(pair, dtype=torch.float32) for name, pair in self.tallies(rows).items()},
        }
        return batch

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        cfg, weights, advantage = self.config.grpo, batch.inputs["weights"], batch.extra["advantage"]
        new, routings = logprobs(model, batch, cfg.temperature)
        ratio = (new - batch.extra["old"]).exp()
        losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - cfg.clip_eps, 1 + cfg.clip_eps) * advantage)
        sums = dict(batch.extra["sums"])
        if self.reference:
            with torch.no_grad():
                reference = logprobs(self.reference, batch, cfg.temperature)[0]
            kl = (reference - new).exp() - (reference - new) - 1
            losses, sums["kl"] = losses + cfg.kl_weight * kl, ((kl.detach() * weights).sum(), batch.count)
        return self.balanced((losses * weights).sum(), routings, batch, sums)

    def score(self, rows: list) -> Sums:
        """Greedy completions. The loss is minus their reward, so the best checkpoint is the most rewarded."""
        completions = self.completions(self.sampler, rows, [0] * len(rows), temperature=0)
        for c in completions:
            self.notes.append(
                {"prompt": self.tokenizer.decode(c["prompt"]), "completion": c["text"], "reward": c["reward"]}
            )
        sums = self.tallies(completions)
        return {"loss": (-sums["reward"][0], len(rows))} | sums

    def evaluate(self, step: int) -> dict:
        self.sampler = self.whole_model()
        results = super().evaluate(step)
        del self.sampler
        for note in self.notes[:1]:
            say(f"{note['prompt'][-200:]!r} -> {note['completion']!r}, reward {note['reward']:g}")
        return results

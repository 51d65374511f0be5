"""GRPO: sample a group of completions for each prompt, and move toward those that score above their group."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from checkpoint import State
from data.batch import Example, collate
from data.examples import Converter, example_dataset
from data.order import Batch, Dataset, my_share
from engine.build import unsharded
from engine.means import Sums
from model import Model
from objectives.base import Objective
from objectives.judge import logprobs
from objectives.reference import reference_model
from objectives.reward_functions import UserReward, load_reward, short_names
from sample import Sampling, complete
from trainer_config import TrainerConfig
from utils import UserError, gather, say, seed_from, warn

Completion = dict  # plain values, so that a rollout can be saved with the loop's state
PATIENCE = 3  # rollouts in a row with nothing to learn from, before the run says so


class Grpo(Objective):
    """Group relative policy optimisation (Shao et al., 2024). A step's sequences are the model's own completions."""

    section = "grpo"
    defaults = {"training.dropout": 0.0}  # it compares forward passes, which dropout would blur
    weighs_tokens = False

    @classmethod
    def check_config(cls, config: TrainerConfig) -> None:
        super().check_config(config)
        if config.training.rows_per_step % config.grpo.group_size:
            raise UserError("batch_size x gradient_accumulation_steps must be a multiple of group_size")
        if config.grpo.max_new_tokens >= config.training.block_size:
            raise UserError("max_new_tokens must be below block_size")
        if config.reward_weights and len(config.reward_weights) != len(config.reward_fn):
            raise UserError(
                f"reward_weights needs a weight for each of the {len(config.reward_fn)} rewards in reward_fn"
            )
        if config.reward_weights and not any(config.reward_weights):
            raise UserError("reward_weights are all 0, which leaves nothing to learn from; raise one")

    def load_data(self) -> Dataset:
        cfg = self.config.grpo
        if any(not 0 <= token < self.tokenizer.size for token in cfg.suppress_tokens):
            raise UserError(f"suppress_tokens must be ids below {self.tokenizer.size}; drop the others")
        self.base = self.run.keep("base")
        names = zip(short_names(cfg.reward_fn), cfg.reward_fn, strict=True)
        self.rewards = {short: load_reward(name, self.run.keep, self.device, self.dtype) for short, name in names}
        converter = Converter(self.config, self.tokenizer)
        self.stop_ids = converter.chat.stop_ids
        convert = partial(converter.prompt, is_for_a_reward=self.is_for_a_reward)
        data = example_dataset(self.config, self.sources, converter, convert)
        return replace(data, repeats=cfg.group_size * cfg.grpo_steps)

    def is_for_a_reward(self, field: str) -> bool:
        return any(isinstance(reward, UserReward) and reward.takes(field) for reward in self.rewards.values())

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.reference = None
        if self.config.grpo.kl_weight:
            self.reference = reference_model(model, self.base, self.config, self.device, self.dtype)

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
        tokens, old = complete(model, prompts, sampling, seeds)
        texts = [self.tokenizer.decode([token for token in row if token not in self.stop_ids]) for row in tokens]
        judged = [reward(texts, [about for _, about in rows]) for reward in self.rewards.values()]
        weights = cfg.reward_weights or [1.0] * len(judged)
        completions = []
        for index, values in enumerate(zip(*judged, strict=True)):
            total = sum(weight * (value or 0.0) for weight, value in zip(weights, values, strict=True))
            completion = {
                "prompt": prompts[index],
                "tokens": tokens[index],
                "logprobs": old[index],
                "text": texts[index],
                "reward": total,
                "rewards": dict(zip(self.rewards, values, strict=True)),
            }
            completions.append(completion)
        return completions

    def tallies(self, completions: list[Completion]) -> dict:
        """Sums to log. Each of several rewards is a mean over the completions that it judged."""
        totals = {
            "reward": sum(completion["reward"] for completion in completions),
            "length": sum(len(completion["tokens"]) for completion in completions),
            "cut_off": sum(completion["tokens"][-1] not in self.stop_ids for completion in completions),
        }
        sums = {name: (total, len(completions)) for name, total in totals.items()}
        for name in self.rewards if len(self.rewards) > 1 else ():
            values = [completion.get("rewards", {}).get(name) for completion in completions]
            sums[f"reward/{name}"] = (sum(filter(None, values)), len(values) - values.count(None))
        return sums

    def watch_variance(self, kept: dict) -> None:
        completions = kept["rollout"]
        unused = kept.setdefault("unused_rewards", dict.fromkeys(self.rewards, 0))  # rollouts before its first verdict
        for name in [name for name in unused if name in self.rewards]:
            unused[name] += 1
            if any(completion["rewards"][name] is not None for completion in completions):
                del unused[name]
            elif unused[name] == PATIENCE:
                warn(f"the reward {name} has returned None for every answer of {PATIENCE} rollouts; check it")
        kept["flat_rollouts"] = kept.get("flat_rollouts", 0) + 1 if all(c["flat"] for c in completions) else 0
        if kept["flat_rollouts"] == PATIENCE:
            all_cut = self.tallies(completions)["cut_off"][0] == len(completions)
            fix = "every answer was cut off, so raise max_new_tokens" if all_cut else "check reward_fn"
            warn(
                f"nothing to learn from: in {PATIENCE} rollouts, all answers to a prompt got the same reward, such as "
                f"{completions[0]['reward']:g}; {fix}, or use a start or prompts that sometimes succeed"
            )

    @torch.no_grad()
    def rollout(self, first_prompt: int) -> list[Completion]:
        """Ranks share the sampling, and each ends up with every completion."""
        cfg, group = self.config.training, self.config.grpo.group_size
        model = unsharded(self.model, self.config, self.device, self.dtype)
        mine = []
        with self.evaluating():
            for part in my_share(range(first_prompt * group, first_prompt * group + cfg.rows_per_step), cfg.batch_size):
                rows = [self.data.row(number // group) for number in part]
                seeds = [seed_from(cfg.seed, number) for number in part]
                mine += self.completions(model, rows, seeds, self.config.grpo.temperature)
        completions = [completion for part in gather(mine) for completion in part]
        rewards = np.array([completion["reward"] for completion in completions]).reshape(-1, group)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
        flat = np.repeat(np.ptp(rewards, axis=1) == 0, group)
        for index, completion in enumerate(completions):
            completion |= {"advantage": float(advantages.flat[index]), "flat": bool(flat[index])}
        return completions

    def next_step(self, state: State) -> list[Batch]:
        cfg, kept = self.config.training, state.objective
        if kept.get("uses", 0) % self.config.grpo.grpo_steps == 0 or len(kept["rollout"]) != cfg.rows_per_step:
            first = kept.get("prompts", 0)
            kept |= {
                "rollout": self.rollout(first),
                "uses": 0,
                "prompts": first + cfg.rows_per_step // self.config.grpo.group_size,
            }
            self.watch_variance(kept)
        kept["uses"] += 1
        parts = my_share(range(cfg.rows_per_step), cfg.batch_size)
        return self.shaped([self.collate([kept["rollout"][index] for index in part]) for part in parts])

    def collate(self, rows: list) -> Batch:
        """Each completion counts once, however long it is: its tokens weigh 1 / length."""
        examples = [
            Example(
                np.array(row["prompt"] + row["tokens"]),
                np.repeat([0, 1 / len(row["tokens"])], [len(row["prompt"]), len(row["tokens"])]),
            )
            for row in rows
        ]
        batch = collate(examples, self.pack_to)
        batch.count = len(rows)
        batch.extra["old"] = torch.tensor([value for row in rows for value in row["logprobs"]] or [0.0])
        batch.extra["advantage"] = torch.tensor([row["advantage"] for row in rows for _ in row["tokens"]] or [0.0])
        flat = sum(row.get("flat", not row["advantage"]) for row in rows)
        sums = self.tallies(rows) | {"no_variance": (flat, len(rows))}
        batch.extra["sums"] = {name: torch.tensor(pair, dtype=torch.float32).unbind() for name, pair in sums.items()}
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
        self.seen += [
            {"prompt": self.tokenizer.decode(c["prompt"]), "completion": c["text"], "reward": c["reward"]}
            for c in completions
        ]
        sums = self.tallies(completions)
        return {"loss": (-sums["reward"][0], len(rows))} | sums

    def evaluate(self, step: int) -> dict[str, float]:
        self.sampler = unsharded(self.model, self.config, self.device, self.dtype)
        results = super().evaluate(step)
        del self.sampler
        seen = [row for rows in gather(self.seen) for row in rows]
        self.write_rows("samples", step, seen)
        if seen:
            say(f"{seen[0]['prompt'][-200:]!r} -> {seen[0]['completion']!r}, reward {seen[0]['reward']:g}")
        return results

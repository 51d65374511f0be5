"""The reward that both sides of the `grpo` case learn from. It costs nothing, and differs within a group."""


def letters(completion: str) -> float:
    return sum(map(str.isalpha, completion)) / max(1, len(completion))

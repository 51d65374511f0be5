"""Whether a completion gives the reference answer. Both are only matched against patterns, and never evaluated."""

import re
from fractions import Fraction

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:\d+/[1-9]\d*|{DIGITS})")
LONGEST = 200  # characters of an answer that are compared
# In this order, each pattern and what stands for it.
PLAINER = [
    ("\u2212", "-"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\{,\}|(?<=\d)(?:\\[,;! ]|[\u202f\u2009])(?=\d{3}(?!\d))", ","),
    (r"\\(?:left|right|displaystyle)(?![a-z])|\\[,;! ()\[\]]|\\?\$", ""),
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"(\d+)\s*\\frac\{(\d+)\}\{(\d+)\}", r"\1 \2/\3"),
    (r"\\frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
]
ORNAMENT = re.compile(r"^[a-zA-Z]\s*=\s*|\s*(\\?%|\^\{?\\circ\}?|°|\\(text|mbox|mathrm)\{[^{}]*\})$")


def plainer(text: str) -> str:
    for pattern, simple in PLAINER:
        text = re.sub(pattern, simple, text)
    return text.strip()


def boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, if it is closed."""
    start, depth = text.rfind("\\boxed{"), 0
    for brace in re.finditer("[{}]", text[start:]) if start >= 0 else ():
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start + len("\\boxed{") : start + brace.start()]
    return None


def value_of(text: str) -> Fraction | None:
    """If it is one number, with at most a name before it and a unit after it."""
    text = re.sub(r"(?<=\d) (?=\d{3}(?![\d/]))", ",", ORNAMENT.sub("", text[:LONGEST]).strip(" *").rstrip("."))
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+/[1-9]\d*)", text):
        return Fraction(mixed[1] + mixed[2]) + Fraction(mixed[1] + mixed[3])
    if power := re.fullmatch(rf"(-?(?:{DIGITS}))(?:[eE]|\s*\\(?:times|cdot)\s*10\^\{{?)([-+]?\d{{1,2}})\}}?", text):
        return Fraction(power[1].replace(",", "")) * Fraction(10) ** int(power[2])
    return Fraction(text.replace(",", "")) if NUMBER.fullmatch(text.removeprefix("+")) else None


def as_words(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text).strip().rstrip(".").casefold()
    return "".join(text.split()) if re.search(r"[\\^=+,]", text) else text


def matches(completion: str, answer: object) -> bool:
    """The last \\boxed{} counts, or what follows `####` as in GSM8K, or else the last number or the whole text.

    Reasoning that ends in </think> does not count.
    """
    wanted = plainer(boxed(str(answer)) or str(answer).rpartition("####")[2])
    completion = completion.rpartition("</think>")[2]
    box = boxed(completion)
    given = plainer(completion.rpartition("####")[2] if box is None else box)
    value = value_of(wanted)
    if value is None:
        return as_words(given) == as_words(wanted)
    if box is not None or value_of(given) is not None:
        return value_of(given) == value
    text = plainer(completion)
    found = re.findall(rf"####\s*({NUMBER.pattern})", text) or NUMBER.findall(text)
    return bool(found) and value_of(found[-1]) == value

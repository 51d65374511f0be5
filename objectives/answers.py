"""Whether a completion gives the reference answer. Both are only matched against patterns, and never evaluated."""

import re
from fractions import Fraction

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
POWER = r"(?:[eE]|\s*(?:\\times|\\cdot|×)\s*10\^\{?)(?P<power>[-+]?\d{1,2})\}?"
NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?:(?P<whole>\d+) (?=\d+/[1-9]))?(?P<digits>{DIGITS})"
    rf"(?: ?/ ?(?P<under>{DIGITS})|{POWER}|\^\{{?(?P<exponent>-?\d{{1,2}})(?![\d.]\d)\}}?)?"
    r"(?: ?(?P<word>thousand|million|billion)\b)?"
)
MARKED = re.compile(rf"####\s*{NUMBER.pattern}")
WORDS = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9}
LONGEST = 200  # characters of an answer that are compared
# In this order, each pattern and what stands for it.
PLAINER: dict = {
    "\u2212": "-",
    r"\\[dt]frac": r"\\frac",
    r"\{,\}|(?<=\d)(?:\\[,;! ]|[\u202f\u2009])(?=\d{3}(?!\d))": ",",
    r"\\(?:left|right|displaystyle)(?![a-z])|\\[,;! ()\[\]]|\\?\$": "",
    r"\\frac\s*(\d)\s*(\d)": r"\\frac{\1}{\2}",
    r"(\d+)\s*\\frac\{(\d+)\}\{(\d+)\}": r"\1 \2/\3",
    r"\\frac\{(-?[\d.]+)\}\{([\d.]+)\}": r"\1/\2",
    r"\\sqrt\s*(\w)": r"\\sqrt{\1}",
    r"(?<=\d)\s*\\(?:text|mbox|mathrm)\{\s*([^{}]*)\}": r" \1",
    r"\\(?:text|textbf|mathbf|mbox|mathrm)\{([^{}]*)\}": r"\1",
    r"(?<![\d.,])\d{1,3}(?: \d{3})+(?![\d/])": lambda digits: digits[0].replace(" ", ","),
    r"\b([cdkm]?m|ft|in|units?)\^\{?[23]\}?": r"\1",  # an area's or a volume's
}
# A name before a number, or a unit after it. A letter that touches it, as in 2x, is none.
ORNAMENT = re.compile(r"^[a-zA-Z]\s*=\s*|\s*(\\?%|\^\{?\\circ\}?|°[CF]?)$")
UNIT = re.compile(r"(?: (?!(?:pi|or|and|to|not)\b)[a-zA-Z/]+){0,3}")
FORMULA_BEFORE = re.compile(r"(?:\^\{?|\\sqrt\{|√)$")
FORMULA_AFTER = re.compile(r"\s*(?:\\pi|π|\\sqrt|√|\^(?!\{?\\circ))")


def plainer(text: str) -> str:
    for pattern, simple in PLAINER.items():
        text = re.sub(pattern, simple, text)
    return text.strip()


def boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, if it is closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:place]
    return None


def number_value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > LONGEST:
        return None
    value, under = (Fraction((number[part] or "1").replace(",", "")) for part in ("digits", "under"))
    if not under or (number["exponent"] and not value):
        return None
    value = int(number["whole"] or 0) + value ** int(number["exponent"] or 1) / under
    value *= Fraction(10) ** int(number["power"] or 0) * WORDS[number["word"]]
    return -value if number["minus"] else value


def value_of(text: str) -> Fraction | None:
    """If it is one number, with at most a name before it and a unit after it."""
    text = ORNAMENT.sub("", text[:LONGEST]).strip(" *").rstrip(".").removeprefix("+")
    number = NUMBER.match(text)
    return number_value(number) if number and UNIT.fullmatch(text, number.end()) else None


def last_value(text: str) -> Fraction | None:
    """Of the number after `####`, or else of the last one. It has none if it is only a part of a formula."""
    numbers = list(MARKED.finditer(text)) or list(NUMBER.finditer(text))
    if not numbers:
        return None
    last = numbers[-1]
    if FORMULA_BEFORE.search(text, 0, last.start()) or FORMULA_AFTER.match(text, last.end()):
        return None
    return number_value(last)


def as_words(text: str) -> str:
    text = text.strip().rstrip(".").casefold()
    return "".join(text.split()) if re.search(r"[\\^=+,]", text) else text


def matches(completion: str, answer: object) -> bool:
    """The last \\boxed{} counts, or what follows `####` as in GSM8K, or else the last number or the whole text.

    Reasoning between think tags does not count, even if it was cut off.
    """
    wanted = plainer(boxed(str(answer)) or str(answer).rpartition("####")[2])
    completion = completion.rpartition("</think>")[2].partition("<think>")[0]
    box = boxed(completion)
    given = plainer(completion.rpartition("####")[2] if box is None else box)
    if re.fullmatch("[A-Z]", wanted) and (choice := re.match(r"\(?([A-Z])[).:](?!\S)", given)):
        return choice[1] == wanted
    value = value_of(wanted)
    if value is None:
        return as_words(given) == as_words(wanted)
    if box is not None or value_of(given) is not None:
        return value_of(given) == value
    return last_value(plainer(completion)) == value

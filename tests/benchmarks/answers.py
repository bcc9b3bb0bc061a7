"""Count the false accepts and false rejects of ``answers_match`` and of math-verify.

    python tests/benchmarks/answers.py [--cases 100] [--seed 0] [--show]

Each case is built from a known value, so its right verdict comes from neither checker.
"""

import argparse
import logging
import random
from collections.abc import Iterator
from fractions import Fraction

from math_verify import parse, verify

from workbench import answers_match

FRAMES = [
    r"So we get $\boxed{@}$.",
    r"Adding the 2 parts gives \[ \boxed{@} \] after 3 steps.",
    "The final answer is $@$. I hope it is correct.",
    "Therefore $@$ is the solution.",
    "<think>Perhaps 17.</think><answer>$@$</answer>",
]
TAKEN_BACK = [
    r"No, that is wrong. It is \boxed{",
    "Wait, that can't be right.",
    "I made a mistake, so let me start again.",
    "On reflection I doubt it.",
]


def forms(a: int, b: int) -> dict[str, list[str]]:
    """For each kind of value, ways to write the one that ``a`` and ``b`` decide."""
    n, part = 1000 * a + b, Fraction(2 * a + 1, 8)
    return {
        "whole": [f"{n}", f"{n:,}", f"{n:,}".replace(",", "{,}"), f"{n}.0", f"x = {n}"],
        "fraction": [rf"\frac{{{part.numerator}}}{{8}}", f"{part}", f"{float(part)}"],
        "root": [rf"{a}\sqrt{{2}}", rf"\sqrt{{2}} \cdot {a}", rf"\frac{{{2 * a}}}{{\sqrt2}}"],
        "polynomial": [f"x^2 + {a}x - {b}", f"{a}x - {b} + x^{{2}}", f"x(x + {a}) - {b}"],
        "interval": [f"({-a}, {b}]", rf"\left({-a}, {b}\right]"],
        "inequality": [rf"x \le {a}", rf"{a} \geq x", f"x <= {a}"],
        "list": [f"{a}, {-b}", f"{-b}, {a}", rf"\{{{-b}, {a}\}}", rf"{a} \text{{ and }} {-b}"],
    }


def cases(rng: random.Random) -> Iterator[tuple[str, bool, str, str]]:
    """One case of each kind, as its kind, its right verdict, the reply and the gold."""

    def framed(answer: str) -> str:
        return rng.choice(FRAMES).replace("@", answer)

    a, b = rng.sample(range(3, 98), 2)
    kind = rng.choice(list(same := forms(a, b)))
    gold, right, wrong = same[kind][0], same[kind], forms(a + 1, b)[kind]
    yield "the same value in another form", True, framed(rng.choice(right)), gold
    yield "several boxes", True, rf"We get \boxed{{{-b}}} and \boxed{{{a}}}.", f"{a}, {-b}"
    yield "a restatement", True, rf"So ${b}x = {a * b}$, or $x = \boxed{{{a}}}$.", f"{a}"
    correction = f"{framed(wrong[0])} That was wrong. {framed(gold)}"
    yield "a correction", True, correction, gold
    yield "another value", False, framed(rng.choice(wrong)), gold
    guesses = rng.choice([" or ", ", ", " and "]).join(
        rf"$\boxed{{{g}}}$" for g in (wrong[0], gold)
    )
    yield "a list of guesses", False, guesses, gold
    yield "an answer taken back", False, f"{framed(gold)} {rng.choice(TAKEN_BACK)}", gold
    formula, value = rng.choice(
        [
            (rf"\frac{{{a} \times {b}}}{{1}}", a * b),
            (f"{a}^{{2}}", a * a),
            (rf"\sqrt{{{a * a}}}", a),
            (rf"\frac{{{a * b}}}{{{b}}}", a),
            (rf"\frac{{1}}{{{a}}} + \frac{{1}}{{{b}}}", Fraction(a + b, a * b)),
        ]
    )
    yield "arithmetic left undone", False, framed(formula), f"{value}"
    near = rng.choice([r"\frac{1}{2^{1@}}", "0.000000@", "0.1234567@"])
    yield "a nearby value", False, framed(near.replace("@", f"{a}3")), near.replace("@", f"{b}3")


def math_verify(reply: str, gold: str) -> bool:
    return verify(parse(f"${gold}$"), parse(reply))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print what answers_match gets wrong")
    options = parser.parse_args()
    logging.disable()
    rng, errors = random.Random(options.seed), {}
    for _ in range(options.cases):
        for kind, right, reply, gold in cases(rng):
            counts = errors.setdefault((kind, right), [0, 0])
            for i, checker in enumerate((answers_match, math_verify)):
                counts[i] += (missed := checker(reply, gold) != right)
                if missed and options.show and checker is answers_match:
                    print(f"{kind}: {reply!r} for {gold!r}")
    print("| Reply | Error | `answers_match` | math-verify |\n|---|---|---|---|")
    for (kind, right), (ours, theirs) in errors.items():
        print(
            f"| {kind.capitalize()} | false {'reject' if right else 'accept'} | {ours} | {theirs} |"
        )


if __name__ == "__main__":
    main()

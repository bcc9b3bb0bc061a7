import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench.tasks import latex
from workbench.tasks.answers import answers_match, gold_answer, marked_answer

RIGHT = {
    "12300": [
        "$12,300", "12{,}300", "12,300.00 dollars.", r"\boxed{12\,300}", r"\$12,\!300", "12 300",
        "12\u202f300", "12'300", "12.300,00 €", "1.23e4", r"1.23 \times 10^{4}", "12.3k",
        "12.3 thousand", "twelve thousand three hundred", "１２３００", "USD12300", "1.23×10⁴",
    ],
    "5": [
        "5", " 5.\n", "+5", "five", "It is 5!", "**5**", "*5*", "`5`", "(5)", "- 5", "x = 5", "5.0",
        "2 + 3 = 5", "2+3=5.", "10 - 5 = 5", "#### 5", "so\n####5", "#### 5\n\nQuestion 2: 7 more",
        r"\boxed{5}", r"$\boxed{\text{5}}$", r"\boxed{5 \text{ cm}^2}", r"\boxed{5^\circ}",
        "<answer>5</answer>", "<ANSWER>\n5 apples\n</ANSWER>", r"<answer>\boxed{5}</answer>",
        "3 < 4, so <answer>5</answer> in 2 steps", "<answer>as 4 < 6 it is 5</answer>",
        "<think>4 or 6</think>5", "4?</think> 5", "<think>\\boxed{4}</think>It is 5.",
        "The answer is 5 because 2 + 3 is less than 6.", "The answer is 2 + 3 = 5.",
        "**Answer:** 5\nChecked 2 times.", "The answer is 5, not 4.", "It's 5, not 4.",
        "The answer is five.", "She has **5** left after 3 days.", "5 (2 + 3)", "5kg", "5th",
        "#### Step 1\nAdd 2 and 3.\n#### Step 2\nWe get 5.", "The largest of 1, 5, 3 is 5.",
        "There are 5 for the two of them.", r"First \boxed{4}. That was wrong: \boxed{5}",
        "<answer>5</answer><answer>5</answer>", "5 m^2", "5 m²", "答案是5。", "5<|im_end|>", "=> 5",
        "The answer is 4. No, wait. The answer is 5.", "He needs at least 5.", "<b>5</b>",
        "Final answer:\n\n$$5$$", "5 dollars ($5)", "3 * 4 = 12\n5", "$5/day",
        "Total: 5", "Total for day 3: 5", "Add 2 to 3, so probably 5", r"x \implies 5",
    ],
    "-5": ["-5", "−5", "-$5", "$-5",
           "negative five", "x=-5", "It is -5.", r"\boxed{-5}", "2 - 7 = -5"],
    "1/2": ["0.5", ".5", "½", r"\frac{1}{2}", r"\dfrac12", "2/4", "50%", "0,5", "0.5 or 1/2"],
    "-0.5": [r"-\frac{1}{2}", r"\boxed{-\frac{1}{2}}", r"\frac{-1}{2}", "-1/2", r"It is -\frac12"],
    "2.5": ["2 1/2", "2½", r"2\frac{1}{2}", "5/2", "2.50"],
    "50": ["50%", r"50\%", "50 percent"],
    "1/3": ["0.333333", "0.3333333333333333"],
    "1": ["one", "The answer is one.", "There is one."],
    "123000": ["1,23,000"],
    "3 * 6 = <<3*6=18>>18\n#### 18": ["18", "She makes $18."],
    r"So it is $\boxed{18}$.": ["18"],
    "Add them. The answer is 18.": ["18"],
    "$1,000 dollars": ["1000", "one thousand"],
    "Paris": ["paris", "**Paris**.",
              "The capital is Paris.", "Answer: Paris", r"\boxed{\text{Paris}}"],
    "yes": ["Yes.", "Yes, it is even.", "No, wait. The answer is yes.", "Odd? No. Even? Yes."],
    "B": [
        "(B)", "B) Paris", "The answer is (B).", "<answer>b</answer>", "**B**", "B) No",
        "B. The answer is b.", "B, i.e. Paris", "B. Option B is a city.", "Yes, the answer is B.",
        "That rules out A and C. The answer is B.", "The answer is B. A, C and D are wrong.",
        "A or B? Only one is in France.\nAnswer: B", "A. London is not.\nSo the answer is B.",
        "a = c.\nThe answer is B.", r"Not A. So \boxed{B}", "#### B",
    ],
    "[1.5,2.5]": ["[1.5, 2.5]", "<answer>[1.5,2.5]</answer>"],
    "3:30": ["It is 3:30."],
    "St. Louis": ["St. Louis", "<answer>St. Louis</answer>"],
}  # fmt: skip
WRONG = {
    "5": [
        "", "15", "55", "0.5", "5.5", "-5", "1/5", "5/2", "4 or 5", "5 or 4", "4, 5", "4,5", "4 5",
        "4-5", "4 to 5", "between 4 and 5", "4; 5", "3\n4\n5", "4 or 5 or 5", "four or 5",
        "4 apples or maybe 5 apples", "It is 4. Or maybe 5.", "5 (or 6)", "x = 4 or x = 5",
        "The answer is 5 or 6.", "The answer is 5, 6 or 7", "The answer is 5. Or it could be 6.",
        r"\boxed{4} or \boxed{5}", r"\boxed{4}, \boxed{5}", r"4 or \boxed{5}", r"\boxed{5} or 6",
        r"\boxed{4, 5}", r"\boxed{4 \text{ or } 5}", "<answer>4 or 5</answer>", "#### 4 or 5",
        "<answer>5</answer><answer>4</answer>", "<answer>4</answer> <answer>5</answer>",
        "<answer></answer> 5", r"5 so \boxed{4}", "<think>5", "<think>5</think>", "not 5",
        "The answer is not 5.", "more than 5", "x < 5", "2^5", "2 + 5", "5 + 5", "5x", r"5\pi",
        "√5", "sqrt(5)", "3:5", "v5", "5 million", "[4, 5]", "1.2.5", "5 or more", "5²",
        "**4** or **5**", "4? 5?", "4 vs 5", "x-5", "5/x", "(x)+5", r"\boxed{4} \boxed{5}",
        r"\boxed{2 + 3}", "5/0", "5e999999999", r"\frac{x}{5}", r"\frac{5}{x}", "5 ± 1",
    ],
    "12300": ["12.300"],
    "1/2": ["[0.5,1.5]"],
    "1.5": ["[1.5,2.5]", "[1,5]"],
    "2.5": ["[1.5,2.5]", "[1.5, 2.5]"],
    "[1.5,2.5]": ["1.5", "2.5", "15.25"],
    "1": ["No one knows.", "the largest one"],
    "1/3": ["0.33", "3"],
    "12345678901234567890": ["12345678901234567891"],
    "0.0000001": ["0", "0.0000002"],
    "3 * 6 = 18\n#### 18": ["3", "6"],
    "Paris": ["London or Paris", "It is not Paris.", "Parisian", "London, Paris", "Pairs"],
    "Apollo 11": ["11"],
    "yes": ["Yes, or no.", "no", "Yes. No.", "No. Yes.", "No. The answer is yes.", "yes/no"],
    "A": ["A cat did it.", "A, or maybe not"],
    "5 pm": ["5 am"],
    "": ["", "5"],
}  # fmt: skip


def pairs(table):
    return [(response, gold) for gold, responses in table.items() for response in responses]


@pytest.mark.parametrize(("response", "gold"), pairs(RIGHT))
def test_a_right_answer_matches(response, gold):
    assert answers_match(response, gold) is True


@pytest.mark.parametrize(("response", "gold"), pairs(WRONG))
def test_a_wrong_or_hedged_answer_does_not(response, gold):
    assert answers_match(response, gold) is False


UNDONE = {
    "1517": [r"\frac{37 \times 41}{1}", r"37^{1} \cdot 41", r"\sqrt{1517^2}", r"\frac{3034}{2}"],
    "12": [r"\sqrt{144}", "84/7", r"\log_2 4096", r"\binom{12}{1}", r"\frac{4!}{2}"],
    r"\frac{5}{6}": [r"\frac{1}{2} + \frac{1}{3}", r"1 - \frac16", r"\frac{2 + 3}{6}"],
    r"6\pi": [r"2 \times 3 \times \pi", r"(2 + 4)\pi", r"\binom{4}{2}\pi"],
    r"\frac{\sqrt{3}}{2}": [r"\sin \frac{\pi}{3}", r"\cos(\pi/6)"],
    "6+9i": ["(1+2i)6-3i"],
    "(5, 6)": [r"(2 + 3, 2 \times 3)"],
}


@pytest.mark.parametrize(("formula", "gold"), pairs(UNDONE))
def test_arithmetic_is_paid_only_once_it_is_worked_out(formula, gold):
    assert not answers_match(rf"\boxed{{{formula}}}", gold)
    assert answers_match(rf"${formula} = \boxed{{{gold}}}$", gold)


@pytest.mark.parametrize("form", [r"\boxed{{{}}}", "<answer>{}</answer>", "The answer is {}"])
@pytest.mark.parametrize(("first", "second"), [("5", "6"), ("B", "C"), ("Paris", "Lyon")])
def test_an_answer_that_is_taken_back_is_not_paid_and_its_successor_is(form, first, second):
    said = form.format(first)
    for words in (
        r"No, that is wrong. It is \boxed{", "Hmm: <answer>", "That's incorrect.", "No, wait",
        "I made a mistake.", "This isn't right.", "That cannot be right.", "Scratch that.",
        "On reflection I doubt it.", "Actually, no.", "Ignore that.", "Disregard the above.",
        "I withdraw that answer.", "Never mind.", "I was mistaken.", "Let me try again.",
        "That doesn't look right.", "Oops, that is not it.", "On second thought, no.",
        "But that would be wrong.", "I need to reconsider.", "I withdraw this.",
    ):  # fmt: skip
        assert not answers_match(f"{said}. {words}", first), words
    corrected = f"{said}. That was wrong. The answer is {second}."
    assert (answers_match(corrected, first), answers_match(corrected, second)) == (False, True)
    for words in ("If this is wrong, tell me.", "Wait, let me check. Yes, that is right."):
        assert answers_match(f"{said}. {words}", first), words


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        (r"\boxed{5}. Actually, the answer is 6.", "5", False),
        (r"\boxed{5}. Actually, the answer is 6.", "6", True),
        (r"\boxed{5}. Sorry, I meant 6.", "5", False),
        (r"\boxed{5}. Actually the correct value is 6.", "5", False),
        (r"So $18 = 2x$, or $x = \boxed{9}$.", "9", True),
        (r"So $2(x+1) = 20$, or $x = \boxed{9}$.", "9", True),
        (r"\boxed{\sqrt{8}+\sqrt{2}}", r"3\sqrt2", False),
        (r"\boxed{\sqrt{2}\sqrt{3}}", r"\sqrt6", False),
        (r"\boxed{\frac12 + \frac{\sqrt5}{2}}", r"\frac{1+\sqrt5}{2}", True),
        (r"\boxed{f(7)}", "7", False),
        (r"\boxed{5}. Final answer: 6", "5", False),
        (r"\boxed{5}. Correction: 6", "5", False),
        (r"\boxed{5}. No. It is 6.", "5", False),
        (r"\boxed{5}, which is wrong.", "5", False),
        (r"The answer is not \boxed{5}.", "5", False),
        ("<answer>5</answer> The answer is 6.", "5", False),
        ("The answer is 5. Actually, 6.", "5", False),
        (r"So $x$ cannot be \boxed{5}. No other value fails.", "5", True),
        (r"We get \boxed{5}. Don't forget that 0 is even. Answer: 5", "5", True),
        ("No, that is wrong.", "no", True),
        ("No, cats cannot fly.", "false", True),
        ("It is true.", "yes", True),
        ("Yes. False.", "true", False),
        ("Tin is a metal, so B.", "B", True),
        (r"\boxed{\frac14}", "25%", True),
        (r"So $2x = 18$, or $x = \boxed{9}$.", "9", True),
        (r"Then x + 1 = 10 or x = 9.", "9", True),
        (r"That is 120 minutes, or \boxed{2} hours.", "2", True),
        (r"We get $3 \times 3$, or $\boxed{9}$.", "9", True),
        (r"So $x = 18$, or $x = \boxed{9}$.", "9", False),
        (r"It is 3 hours, or \boxed{2} hours.", "2", False),
        (r"The roots are \boxed{3} and \boxed{-4}.", "3, -4", True),
        (r"$x = \boxed{-4}$ or $x = \boxed{3}$", "3, -4", True),
        ("The roots are -4 and 3.", "3, -4", True),
        (r"\boxed{(1, 2)}, \boxed{(2, 1)}", "(2,1),(1,2)", True),
        (r"\boxed{\pm 2}", "2, -2", True),
        (r"The roots are \boxed{3} and \boxed{-4}.", "-4", False),
        (r"\boxed{2}, \boxed{3} and \boxed{-4}", "3, -4", False),
        (r"\boxed{3, 3}", "3, -4", False),
        (r"\boxed{x = 4, y = 3}", "x = 3, y = 4", False),
        (r"\boxed{3, 1, 2}", "1, 2, 3", False),
        ("5,2", "2,5", False),
        (r"So $2 > x$ is the solution.", "x < 2", True),
        (r"So $x \leq 2$ is the solution.", "x < 2", False),
        (r"It is $x > 2$ or $x < 2$.", "x < 2", False),
        (r"We do not get $x < 2$.", "x < 2", False),
        (r"Expand $(x+1)^2$.", "x^2 + 2x + 1", False),
        (r"\boxed{x(x + 3) - 35}", "x^2 + 3x - 35", True),
        (r"\boxed{\frac{1}{-2}}", "-0.5", True),
        (r"\boxed{(3, 4), (8, 1)}", "a=3,b=4;a=8,b=1", True),
        ("The answer is 7.", "7 (pears)", True),
        ("3.5", "3.5 (square feet)", True),
        ("7", "7 (x + 1)", False),
        ("Oslo", ["Oslo city", "Oslo"], True),
        ("Oslo or Bergen", ["Oslo city", "Oslo"], False),
        ("Oslo", [], False),
        ("[1, 2]", [1, 2], True),
        ("B. tin", "B", True),
        ("(B) tin", "B", True),
        ("The answer is option B because tin is a metal.", "B", True),
        ("A. wood\nB. tin\nC. wool", "B", False),
        ("0.123457", "0.1234567", False),
        ("0.5000004", "0.500000", False),
        ("0.30000000000000004", "0.3", True),
        ("0.666667", "0.6666666666666666", True),
        (r"\boxed{\frac{1}{2^{98}}}", r"\frac{1}{2^{99}}", False),
        (r"\boxed{\frac{1}{2004!}}", r"\frac{1}{2006!}", False),
        (r"\boxed{0}", r"e^{-300}", False),
        (r"\boxed{(0.0000001, 1)}", "(0.0000002, 1)", False),
        (r"\boxed{1.414214}", r"\sqrt{2}", True),
    ],
)
def test_the_verdict_on_corrections_restatements_lists_and_near_misses(response, gold, expected):
    assert answers_match(response, gold) is expected


@pytest.mark.parametrize(
    "gold",
    [
        *WRONG["5"][1:12], "1e5000", "1/0", "5 or more", "[1,5]", "1.2.5", "?", "A or B", "12,34,5",
        "Dr. No", "5 ft 3 in", r"2 \pm \sqrt{3}", "3 (pears); 4 (figs)", "10-15", "a\nb", "5 + 5",
    ],
)  # fmt: skip
def test_every_gold_matches_itself(gold):
    for form in ("{}", r"So \boxed{{{}}}.", "<answer>{}</answer>", "The answer is {}."):
        assert answers_match(form.format(gold), gold), form


def test_the_gold_may_be_a_number_but_not_none():
    assert answers_match("18", 18) and answers_match("0", 0) and answers_match("0.00001", 1e-5)
    with pytest.raises(ValueError, match="answer_column"):
        answers_match("18", None)


def test_a_worked_solution_gives_its_answer():
    assert gold_answer("9 * 2 = 18\n#### 1,800") == "1,800"
    assert gold_answer(r"Thus $\boxed{\frac{\pi}{2}}$.") == r"\frac{\pi}{2}"


@pytest.mark.parametrize(
    "reply",
    [
        "A. The answer is b.", "a, b, c, d", "A, B", "A or B", "a b c d", "a\nb\nc\nd", "A/B",
        "a; b; c", "(a) (b)", "A and b", "a) London b) Paris", "a. London\nb. Paris", "A. It is b.",
        "The answer is a, b, c or d.", "Surely the answer is A. B. C. D. Hope that helps!",
        "The answer is A. The answer is B.", r"\boxed{A}, B, C", r"A or \boxed{B}",
        "<answer>a, b</answer>", "<answer>A. The answer is b.</answer>", "- A\n- B",
    ],
)  # fmt: skip
def test_naming_several_options_matches_none_of_them(reply):
    assert [gold for gold in "ABCD" if answers_match(reply, gold)] == []


@pytest.mark.parametrize("form", ["{}", r"\boxed{{{}}}", "<answer>{}</answer>", "\n#### {}"])
@pytest.mark.parametrize("gold", ["5", "B", "Paris"])
def test_an_answer_counts_only_outside_a_thought(form, gold):
    answer, long = form.format(gold), "Hm.\n" * 6000
    for thought in ("<think>", "<think>" + long, "<think>a</think><think>", "<THINKING>"):
        assert not answers_match(thought + answer, gold)
        assert marked_answer(thought + answer) is None
        assert answers_match(thought + "</think>" + answer, gold)
    assert answers_match(answer + "<think>" + long + r"\boxed{6}", gold)


@pytest.mark.parametrize("golds", [("3", "4", "5"), ("A", "b", "C"), ("yes", "No")])
def test_no_reply_matches_two_different_answers(golds):
    pieces = [
        *golds,
        " it is ",
        " ",
        "\n",
        ",",
        ". ",
        " or ",
        "<answer>",
        "</answer>",
        "#### ",
        "=",
    ]
    pieces += [r"\boxed{", "}", "**", "The answer is ", "<think>", "</think>", "(", ")", "-", "<"]
    rng = random.Random(0)
    counts = set()
    for _ in range(1500):
        reply = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        counts.add(sum(answers_match(reply, gold) for gold in golds))
    assert counts == {0, 1}


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "1,",
        "1 ",
        " ",
        "\n",
        "{",
        r"\boxed{",
        "<answer>",
        "#### ",
        "answer is ",
        "*",
        "a",
        "7 or ",
        "$x$ ",
        "2x=",
        r"\boxed{1},",
        r"\(",
        "one ",
        "(",
        "\\",
    ],
)
def test_a_huge_repetitive_reply_is_simply_wrong(piece):
    assert not answers_match(piece * 200_000, "5")
    assert not answers_match(piece * 200_000, "Paris")
    assert not answers_match(piece * 200_000, "B")


def test_deeply_nested_boxes_do_not_overflow_the_stack():
    assert not answers_match(r"\boxed{" * 5000 + "4" + "}" * 5000, "5")


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", True),
        (r"The answer is $x^2 + 2x + 1$.", "(x+1)^2", True),
        (r"\boxed{2^{10}}", "1024", False),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", True),
        (r"\boxed{\sqrt{5}}", "5", False),
        (r"\boxed{5\pi}", "5", False),
        (r"\boxed{(2, 1)}", "(1, 2)", False),
        (r"\boxed{\pi} or \boxed{2\pi}", r"2\pi", False),
        (r"\boxed{\pi, 2\pi}", r"2\pi", False),
        ("2024-02-01", "2024-01-02", False),
    ],
)
def test_latex_is_compared_by_value(response, gold, expected):
    assert answers_match(response, gold) is expected


def test_an_endless_computation_is_cut_off_on_any_thread_and_the_next_check_works():
    def check():
        assert threading.current_thread() is not threading.main_thread()
        endless = answers_match(r"\boxed{9^{9^{9^{9}}}}", r"\sqrt{2}")
        return endless, answers_match(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")

    with pytest.warns(UserWarning, match="too long"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(check).result() == (False, True)


def test_a_worker_that_has_died_is_replaced():
    assert answers_match(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")
    latex._idle[-1].process.kill()
    latex._idle[-1].process.wait()
    assert answers_match(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")


def test_the_time_limit_holds_on_a_platform_with_no_timer_signals():
    code = "import signal; del signal.setitimer\nfrom workbench.tasks.latex import _limit\n"
    code += "with _limit(0.1): 9**9**9**9"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.returncode == 1 and "Timeout" in ended.stderr


def test_without_math_verify_latex_is_compared_as_text(monkeypatch):
    monkeypatch.setattr(latex.importlib.util, "find_spec", lambda name: None)
    assert answers_match(r"\boxed{2 \sqrt{2}}", r"2\sqrt{2}")
    with pytest.warns(UserWarning, match="pip install math-verify"):
        assert not answers_match(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")

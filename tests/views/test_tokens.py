import io
import math
import sys

import pytest
import torch
from bs4 import BeautifulSoup

import workbench as wb
from tests.tasks.scripted import Scripted, play
from tests.tiny import tiny_policy
from workbench.chat.ragged import column, values
from workbench.chat.rollouts import episodes

ROW = {"prompt": "2 + 3?", "answer": "5"}
PROMPT = "<|im_start|>user\n2 + 3?<|im_end|>\n<|im_start|>assistant\n"


def scored(replies, rows=(ROW,), **options):
    return play(rows, replies, wb.Reward(lambda response: float(response == "5")), **options)


def soup(rollout, *args, **options):
    return BeautifulSoup(wb.show(rollout, *args, display=False, **options).html, "html.parser")


def fill(span):
    *colour, opacity = map(float, span["style"].partition("rgba(")[2][:-1].split(","))
    return "blue" if colour[2] > colour[0] else "orange", opacity


def test_the_prompt_is_shown_once_and_only_sampled_tokens_are_marked():
    page = soup(scored(["5", "é€"]))
    texts = [block.get_text() for block in page.select(".text")]
    assert texts == [PROMPT, "5<|im_end|>", "é€<|im_end|>"]
    assert len(page.select(".on")) == 2 + 6  # A character of several tokens keeps them all.


def test_what_the_user_says_between_turns_is_not_marked():
    page = soup(scored(["5"], user=lambda history: "Sure?", max_turns=2))
    assert "Sure?" in page.get_text()
    assert "".join(span.get_text() for span in page.select(".on")) == "5<|im_end|>" * 2


def test_hovering_gives_the_token_s_values():
    batch = episodes(scored(["5", "6"]))
    batch["ref_log_probs", "full"] = column(
        -1.0 * mask for mask in values(batch, ("masks", "full"))
    )
    hover = dict(
        line.split() for line in soup(batch, "kl").select(".on")[0]["title"].splitlines()[1:]
    )
    expected = {
        "probability": math.exp(-0.25),
        "log_prob": -0.25,
        "entropy": 0.125,
        "reference": -1,
    }
    expected |= {"kl": math.exp(-0.75) + 0.75 - 1, "advantage": 0.5**0.5}
    assert {k: float(v) for k, v in hover.items()} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("color", ["log_prob", "entropy"])
def test_colour_deepens_with_the_value(color):
    opacities = [fill(span)[1] for span in soup(scored(["abc"]), color).select(".on")]
    assert opacities == sorted(set(opacities)) and len(opacities) == 4


def test_advantages_are_computed_unless_the_rollout_has_them():
    batch = episodes(scored(["5", "6"]))
    assert [fill(span)[0] for span in soup(batch, "advantage").select(".on")[::2]] == [
        "blue",
        "orange",
    ]
    assert "advantage" not in batch
    batch["advantage"] = torch.tensor([-3.0, 0.0])
    fills = [fill(span) for span in soup(batch, "advantage").select(".on")[::2]]
    assert fills[0] == ("orange", 0.6) and fills[1][1] == 0


def test_markup_and_control_characters_stay_text():
    nasty = '</div><script>alert(1)</script><img src=x onerror="a()">\x1b[2J\x9b\u202e\r'
    term = wb.Reward(lambda: {nasty: 1, "b": 0}, {nasty: 1.0, "b": 1.0})
    view = wb.show(play([{"prompt": nasty, "answer": nasty}], [nasty], term), display=False)
    page = BeautifulSoup(view.html, "html.parser")
    assert not page.select("script, img")
    for text in (page.get_text(), view.text):
        assert text.count("alert(1)</script><img") == 4
        assert r"\x1b[2J\x9b\u202e\r" in text and not set(text) & set("\x1b\x9b\u202e\r")


def test_a_script_prints_text_and_a_terminal_gets_colour(capsys, monkeypatch):
    rollout = scored(["5", "6"])
    wb.show(rollout)
    out = capsys.readouterr().out
    assert "#0 reward 1 · advantage +0.71\n    «5<|im_end|>»" in out and "\x1b" not in out

    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    terminal.isatty = lambda: True
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", terminal)
    wb.show(rollout)
    terminal.flush()
    assert b"m5\x1b[0m" in terminal.buffer.getvalue()


def test_the_view_says_what_it_leaves_out():
    assert "Showing 32 of 40 episodes" in soup(scored(["5"] * 8, [ROW] * 5)).get_text()
    page = soup(scored(["a" * 299, "b"]), max_tokens=100)
    assert len(page.select(".text span")) == 100
    assert "Showing 1 of 2" in page.get_text()
    assert f"{300 - len(page.select('.on'))} tokens left out" in page.get_text()


def test_parts_of_a_rollout_and_unscored_ones_can_be_shown():
    rollout = play([ROW, ROW], ["5", "6"])
    for part, size in [
        (rollout, 4),
        (rollout[0], 1),
        (rollout[:, 0], 4),
        (rollout[0, 0], 1),
        (episodes(rollout)[1], 1),
    ]:
        assert soup(part, "advantage").get_text().count("not scored") == size


def test_an_unscored_token_has_no_advantage():
    rollout = play(
        [ROW], ["5", "6", "7"], wb.Reward(lambda response: {"5": 1, "6": 1}.get(response))
    )
    hovers = [span["title"].splitlines()[-1] for span in soup(rollout).select(".on")[::2]]
    assert hovers == ["advantage 0", "advantage 0", "advantage not measured"]


def test_a_shuffled_batch_is_shown_by_group():
    batch = episodes(scored(["5", "6"], [ROW, ROW]))[torch.tensor([0, 2, 1, 3])]
    assert len(soup(batch).select(".card")) == 2


def test_a_real_wrapper_s_rollout_shows_every_token():
    rollout = wb.ChatEnv([ROW], 4, 1).rollout(policy=tiny_policy())
    sampled = sum(len(tokens) for tokens in values(rollout, ("tokens", "response")))
    assert len(soup(rollout, "log_prob").select(".on")) == sampled


def test_bad_input_names_the_fix():
    env = wb.ChatEnv([ROW])
    env.bind(Scripted("5"))
    with pytest.raises(ValueError, match="KLRewardTransform"):
        wb.show(scored(["5"]), "kl")
    with pytest.raises(ValueError, match=r"log_prob.*not 'logprob'"):
        wb.show(scored(["5"]), "logprob")
    with pytest.raises(TypeError, match=r"env\.rollout"):
        wb.show(env)
    with pytest.raises(ValueError, match="Pass a rollout"):
        wb.show(env.reset())

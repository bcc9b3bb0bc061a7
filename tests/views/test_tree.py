import random
import re

import pytest
import torch
from bs4 import BeautifulSoup

import workbench as wb
from tests.tasks.scripted import play
from tests.tiny import tiny_policy
from tests.views.controls import controls, screen
from tests.views.games import guessing
from tests.views.runs import with_rollouts
from workbench.chat.ragged import column, values
from workbench.views.tree import show_tree

SEARCH = """14 episodes, 1 prompt

Guess my number from 1 to 7.
14× reward 1.00 «4∎»
├─ 6× reward 1.00 Lower than 4. «2∎»
│  ├─ 2× reward 1.00 Lower than 2. «1∎»
│  ├─ 2× reward 1.00 [end]
│  └─ 2× reward 1.00 Higher than 2. «3∎»
├─ 6× reward 1.00 Higher than 4. «6∎»
│  ├─ 2× reward 1.00 Lower than 6. «5∎»
│  ├─ 2× reward 1.00 [end]
│  └─ 2× reward 1.00 Higher than 6. «7∎»
└─ 2× reward 1.00 [end]"""


def scored(*replies, rows=("Say it",)):
    return wb.episodes(play(rows, replies, wb.Reward(lambda response: float(response == "abx"))))


def soup(batch, *args, **options):
    return BeautifulSoup(show_tree(batch, *args, display=False, **options).html, "html.parser")


def credits(page):
    tokens = page.select(".tree b:not(.stop)")
    return {token.get_text(): float(token["title"].split()[-1]) for token in tokens}


def size(item):
    return int(item.select_one(".dim").get_text()[:-1])


def test_groups_with_one_prompt_make_one_tree_that_shows_the_strategy(capsys):
    batch = guessing()
    show_tree(batch)
    assert capsys.readouterr().out.strip() == SEARCH
    one = show_tree(batch, group=int(batch["group"][-1]), display=False).text
    assert one.endswith("\n2× reward 1.00 «4∎» Higher than 4. «6∎» Higher than 6. «7∎»")


def test_the_page_reads_as_a_nested_list_with_no_style_sheet():
    page = soup(guessing(secrets=[4, 6]))
    nodes = [" ".join(node.get_text().split()) for node in page.select("li > .node")]
    assert nodes == ["4× 4∎ reward 1.00", "2× end reward 1.00", "2× Higher than 4.6∎ reward 1.00"]
    assert len(page.select("ul > li > ul > li")) == 2 and not page.select("script")
    assert [said.get_text() for said in page.select(".tree q")] == ["Higher than 4."]
    assert page.select_one(".tree q")["title"].startswith("\n<|im_start|>user\nHigher than 4.")
    assert page.summary.get_text() == "Guess my number from 1 to 7."
    assert page.select_one("details .text").get_text().endswith("<|im_start|>assistant\n")


def test_a_shared_token_is_drawn_once_with_its_mean_tree_credit():
    batch = scored("abx", "aby", "ac")
    page = soup(batch)
    # "b" is worth 1 - 0 in the first episode and 0 - 1/2 in the second.
    assert credits(page) == {"a": 0, "b": 0.25, "x": 1, "y": -1, "c": -0.5}
    rewards = [mean.get_text() for mean in page.select(".tree small")]
    assert rewards == [f"reward {mean:.2f}" for mean in (1 / 3, 0.5, 1, 0, 0)]
    fills = {token.get_text(): token["style"] for token in page.select(".tree b")}
    assert fills["x"].endswith("(59,130,246,0.60)") and fills["y"].endswith("(245,130,32,0.60)")
    assert ("credit", "full") not in batch.keys(True)


def test_a_mean_reward_leaves_out_unscored_episodes_and_shows_small_values():
    batch = scored("ab", "ac")
    batch["reward"] = torch.tensor([0.0004, torch.nan])
    rows = show_tree(batch, display=False).text.splitlines()[-3:]
    assert rows == ["2× reward 0.0004 «a»", "├─ 1× reward 0.0004 «b∎»", "└─ 1× «c∎»"]


def test_credit_is_the_stored_one_or_a_name_a_function_or_a_list():
    batch = scored("abx", "aby")
    own = [torch.full((len(t),), 3.0 - 2 * i) for i, t in enumerate(batch["tokens", "full"])]
    expected = {"a": 2, "b": 2, "x": 3, "y": 1}
    assert credits(soup(batch, own)) == credits(soup(batch, lambda _: own)) == expected
    batch["credit", "full"] = column(own)
    assert credits(soup(batch)) == expected
    assert credits(soup(batch, "episode"))["x"] == pytest.approx(0.5**0.5, abs=1e-3)
    assert credits(soup(batch, "turn"))["x"] == 1
    assert values(batch, ("credit", "full"))[0][-1] == 3


def test_the_token_view_colours_each_token_by_its_stored_credit():
    batch = scored("ab")
    batch["credit", "full"] = column([torch.zeros(len(values(batch, ("tokens", "full"))[0]))])
    values(batch, ("credit", "full"))[0][-3:] = torch.tensor([2.0, -2.0, 0.0])
    page = BeautifulSoup(wb.show(batch, "advantage", display=False).html, "html.parser")
    fills = [span["style"].partition("(")[2] for span in page.select(".on")]
    assert fills == ["59,130,246,0.60)", "245,130,32,0.60)", "245,130,32,0.00)"]
    assert "credit -2" in page.select(".on")[1]["title"]


@pytest.mark.parametrize("max_branches", [1, 7, 1000])
def test_every_episode_is_counted_at_every_fork(max_branches):
    draw = random.Random(0)
    page = soup(guessing(lambda _: draw.choice("1234567"), 4), max_branches=max_branches)
    items = page.select("li")
    for item in items:
        assert not item.ul or size(item) == sum(map(size, item.ul.children))
    assert size(items[0]) == 28
    assert min(max_branches, 29) <= len(items) <= 2 * max_branches
    assert any(mark in page.get_text() for mark in ("others", "…")) == (max_branches < 1000)


def test_a_large_batch_makes_a_small_page_that_says_what_it_leaves_out():
    draw = random.Random(0)
    replies = ["".join(draw.choices("ab", k=299)) for _ in range(64)]
    view = show_tree(scored(*replies, rows=["p" * 5000, "q"]), max_trees=1, display=False)
    assert len(view.html) < 100_000 and "p" * 2500 not in view.html
    assert "Showing 1 of 2 prompts" in view.text and view.text.count("\n") < 85
    assert "«" + "a" * 40 + "» [… 240 tokens …] «" + "a" * 19 + "∎»" in str(
        show_tree(scored("a" * 299), display=False)
    )


def test_markup_and_control_characters_stay_text():
    nasty = '"></b><script>alert(1)</script><img src=x onerror="a()">\x1b[2J\u202e'
    rollout = play([nasty], [nasty], user=lambda history: nasty, max_turns=2)
    view = show_tree(rollout, max_tokens=1000, display=False)
    page = BeautifulSoup(view.html, "html.parser")
    assert not page.select("script, img, [onerror]")
    assert view.text.count("alert(1)</script><img") == 4
    assert page.get_text().count("alert(1)</script><img") == 5  # The prompt is also in its fold.
    assert not set(view.html + view.text) & set("\x1b\u202e")


def test_a_terminal_gets_colour_on_sampled_tokens_only(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    show_tree(guessing(secrets=[6]))
    assert re.findall("m([^\x1b]+)\x1b\\[0m", capsys.readouterr().out) == list("4∎6∎")


def test_unscored_and_cut_off_episodes_and_parts_of_a_rollout():
    rollout = wb.ChatEnv(["a"], 4, 1).rollout(policy=tiny_policy())
    for part, episodes in [(rollout, 4), (rollout[0], 1), (wb.episodes(rollout)[1], 1)]:
        page = soup(part)
        assert size(page.li) == episodes and not page.select(".tree small")
    assert "cut off" in soup(rollout).get_text()


def test_the_browser_has_a_tab_for_the_tree_that_follows_the_step_and_the_group():
    view = wb.browse(with_rollouts(), display=False)
    step, group, sample, tab = controls(view, "Step", "Group", "Sample", "ToggleButtons")
    tab.value, step.value, group.index = "tree", 1, 1
    page = BeautifulSoup(screen(view), "html.parser")
    assert [s.get_text() for s in page.select(".tree .said")] == ["step 1 ", "a∎", "b∎"]
    assert page.summary.get_text() == "second" and sample.disabled and page.b.text == "Step 1"
    assert wb.browse(guessing(), "tree", display=False).text == SEARCH


def test_the_browser_opens_on_any_column_with_a_value_for_each_token():
    batch = scored("a", "b")
    for key in ("teacher_kl", "mine"):
        batch[key, "full"] = column([row.float() for row in values(batch, ("masks", "full"))])
    (tab,) = controls(wb.browse(batch, "mine", display=False), "ToggleButtons")
    assert tab.value == "mine" and "teacher_kl" in tab.options


def test_an_unscored_branch_has_no_figure_for_its_credit():
    batch = scored("a", "b", "c")
    batch["reward"] = torch.tensor([1, 0, torch.nan])
    titles = [token["title"] for token in soup(batch).select(".tree b:not(.stop)")]
    assert [title.split("credit ")[-1] for title in titles] == ["+1", "-1", "not measured"]


def test_bad_input_names_the_fix():
    batch = scored("a", "b")
    for options, complaint in [
        ({"credit": "token"}, "episode, turn or tree, not 'token'"),
        ({"credit": [torch.zeros(2)] * 2}, "as long as its tokens"),
        ({"group": 9}, r"no group 9.*\[0\]"),
        ({"max_branches": 0}, "max_branches"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            show_tree(batch, **options)

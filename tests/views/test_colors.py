"""Tokens coloured by values of any kind, in episodes and in pairs."""

import math

import pytest
import torch

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import make_env
from tests.views.controls import controls, screen
from tests.views.test_tokens import fill, scored, soup
from workbench.chat.ragged import column, values

PAIRS = [{"prompt": f"question {i}", "chosen": "yes é", "rejected": "no"} for i in range(3)]


@pytest.fixture(scope="module")
def models():
    return tiny_policy(temperature=0.7), tiny_policy("qwen3")


def hovered(page, name):
    """For each reply, its tokens' values under that name."""
    replies = [text.select(".on") for text in page.select(".text") if text.select(".on")]
    return [[float(s["title"].split(f"\n{name} ")[1].split()[0]) for s in row] for row in replies]


def rows_of(batch):
    return zip(values(batch, ("tokens", "full")), values(batch, ("masks", "full")), strict=True)


@pytest.mark.parametrize("form", ["sampled", "all", "function", "column", "bare"])
def test_the_users_own_values_colour_the_tokens(form):
    batch, name = wb.episodes(scored(["ab", "c"])), "value"
    own = [[2.0, -1.0, 0.0], [math.nan, 1.0]]
    full = [
        torch.tensor([99.0] * (len(t) - len(v)) + v)
        for (t, _), v in zip(rows_of(batch), own, strict=True)
    ]
    batch[name, "full"] = column(full) if form == "column" else column(["text"] * 2)
    color = {"column": name, "bare": own}.get(form) or wb.TokenValues(
        name, {"sampled": own, "all": full, "function": lambda batch: full}[form]
    )
    page = soup(batch, color)
    half = round(0.6 * 0.5**0.7, 2)
    assert [fill(s)[1] for s in page.select(".on")] == [0.6, half, 0, 0, half]
    assert [fill(s)[0] for s in page.select(".on")[:2]] == ["blue", "orange"]
    assert "value not measured" in page.select(".on")[3]["title"]
    assert [end.get_text() for end in page.select(".end .dim")] == ["-2", "2"]
    assert "sum 1, mean 0.333" in page.get_text()


@pytest.mark.parametrize(
    ("ends", "opacities"),
    [({"low": 10, "high": 20}, [0, 0.6]), ({"low": 10}, [0, 0.6]), ({"high": 10}, [0.6, 0.6])],
)
def test_a_scale_of_ones_own_is_kept(ends, opacities):
    page = soup(scored(["a"]), wb.TokenValues("mine", [[10, 20]], **ends))
    assert [fill(span)[1] for span in page.select(".on")] == opacities


@pytest.mark.parametrize("name", ['"><script>', "advantage", "log_prob"])
def test_any_name_is_only_a_name(name):
    page = soup(scored(["a"]), wb.TokenValues(name, [[-3, 3]]))
    assert [fill(span) for span in page.select(".on")] == [("orange", 0.6), ("blue", 0.6)]
    assert name in page.select_one(".end").get_text() and not page.select("script")


def test_implicit_rewards_add_up_to_those_of_the_loss(models):
    page = soup(PAIRS, wb.colors.implicit_reward(*models, beta=0.5))
    sums = torch.tensor([sum(row) for row in hovered(page, "implicit reward")]).view(3, 2).mean(0)
    wanted = wb.DPOLoss(*models, beta=0.5).measure(PAIRS)
    assert sums.tolist() == pytest.approx(
        [wanted["chosen_reward"], wanted["rejected_reward"]], abs=0.01
    )
    assert [side.get_text() for side in page.select(".side")[:3]] == [
        "prompt",
        "chosen",
        "rejected",
    ]
    assert [text.get_text() for text in page.select(".text")[1:3]] == [
        "yes é<|im_end|>",
        "no<|im_end|>",
    ]
    assert "advantage" not in str(page) and "not scored" not in str(page)


@torch.no_grad()
def test_the_change_and_the_teachers_kl_are_those_of_the_plain_models(models):
    policy, other = models
    batch = wb.episodes(make_env(prompts_per_batch=1).rollout(policy=policy))
    changes = hovered(soup(batch, wb.colors.change(other, policy)), "change in log-prob")
    kls = hovered(soup(batch, wb.colors.teacher_kl(policy, other)), "reverse KL to the teacher")
    for (tokens, mask), change, kl in zip(rows_of(batch), changes, kls, strict=True):
        wanted = plain_log_probs(policy.model, tokens) - plain_log_probs(other.model, tokens)
        assert change == pytest.approx(wanted[mask].tolist(), abs=1e-3)
        p, q = (
            torch.distributions.Categorical(logits=m.model(tokens[None]).logits[0, :-1] / 0.7)
            for m in models
        )
        assert kl == pytest.approx(
            torch.distributions.kl_divergence(p, q)[mask[1:]].tolist(), abs=1e-3
        )
    assert (
        min(min(hovered(soup(PAIRS, wb.colors.teacher_kl(*models)), "reverse KL to the teacher")))
        > 0
    )


def test_a_distillation_run_shows_the_kl_that_it_trained_on():
    run = wb.DistillTrainer(tiny_policy(), make_env(), tiny_policy("qwen3")).train(
        1, progress=False
    )
    found = [kl for row in hovered(soup(run.rollout(), "teacher_kl"), "teacher_kl") for kl in row]
    assert sum(found) / len(found) == pytest.approx(run.metrics[0]["teacher_kl"], abs=1e-3)


def test_pairs_take_a_policy_and_only_those_shown_are_scored(models):
    view = wb.show(PAIRS, "log_prob", policy=models[0], max_episodes=2, display=False)
    assert "Showing 2 of 6" in view.text and "chosen mean log_prob" in view.text
    sizes = []

    def ones(batch):
        sizes.append(len(batch))
        return values(batch, ("masks", "full"))

    wb.show(PAIRS * 100, ones, policy=models[0], max_episodes=3, display=False)
    assert sizes == [4]
    page = soup(PAIRS, [[1] * 7, [2] * 3] * 3, policy=models[0], max_episodes=2)
    assert hovered(page, "value") == [[1] * 7, [2] * 3]


def test_bad_input_names_the_fix(models):
    rollout = scored(["ab", "c"])
    with pytest.raises(ValueError, match=r"2 episodes, but 'mine' has values for 1"):
        wb.show(rollout, wb.TokenValues("mine", [[1, 2, 3]]))
    with pytest.raises(ValueError, match=r"Episode 1 has \d+ tokens, of which 2 are sampled"):
        wb.show(rollout, [[1, 2, 3], [1, 2, 3]])
    with pytest.raises(ValueError, match="low below high"):
        wb.TokenValues("mine", [], low=1, high=1)
    with pytest.raises(ValueError, match=r"wb\.colors\.teacher_kl"):
        wb.show(rollout, "teacher_kl")
    with pytest.raises(TypeError, match="policy="):
        wb.show(PAIRS)
    with pytest.raises(ValueError, match=r"Pair 0.*load_pairs"):
        wb.show([{"prompt": "a", "chosen": "b"}], policy=models[0])
    with pytest.raises(ValueError, match=r"Conversation 0.*load_conversations"):
        wb.show([{"prompt": "a", "answer": "b"}], policy=models[0])

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["assistant"])
    foreign = wb.TransformersWrapper(tiny_model(vocab_size=259), tokenizer, max_new_tokens=2)
    with pytest.raises(ValueError, match="different tokenizers"):
        wb.colors.change(foreign, models[0])
    with pytest.raises(ValueError, match="sampled with another tokenizer"):
        wb.show(make_env().rollout(policy=foreign), wb.colors.change(*models))


def test_conversations_are_shown_with_the_tokens_that_sft_trains(models):
    turns = [("user", "a"), ("assistant", "<b>"), ("user", "c"), ("assistant", "de")]
    chat = [{"role": role, "content": text} for role, text in turns]
    rows = wb.load_conversations([chat, {"prompt": "q", "answer": "7"}, chat])
    page = soup(rows, "log_prob", policy=models[0], max_episodes=2)
    assert "".join(s.text for s in page.select(".on")) == "<|im_end|>".join(["<b>", "de", "7", ""])
    scores = [value for row in hovered(page, "log_prob") for value in row]
    loss = wb.SFTLoss(models[0])(rows[:2]).item()
    assert -sum(scores) / len(scores) == pytest.approx(loss, rel=1e-3)
    assert all(t in page.text for t in ("3 conversations", "Conversation 1", "Showing 2 of 3"))


def test_the_browser_gives_a_colour_of_the_users_own_a_named_button(models):
    rollout = make_env().rollout(policy=models[0])
    own = {"by_turn": wb.credit.by_turn, "change in log-prob": wb.colors.change(*models)}
    for name, color in own.items():
        view = wb.browse(rollout, color, display=False)
        (buttons,), opening = controls(view, "ToggleButtons"), screen(view)
        assert buttons.label == name and name in opening
        buttons.value = "mask"
        assert "context only" in screen(view)
        buttons.label = name
        assert screen(view) == opening

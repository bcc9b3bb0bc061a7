import asyncio
import json

import pytest
import torch

import workbench as wb
from tests.chat.helpers import Scripted, byte_tokenizer, run, says
from workbench.chat.ragged import column


def asked(td):
    return [history[-1].content for history in td["history"].prompt]


def bound(*args, **options):
    env = wb.ChatEnv(*args, **options)
    env.bind(Scripted(["a"]))
    return env


def test_groups_sit_side_by_side_and_the_data_cycles():
    env = bound(["a", "b", "c"], group_size=2, prompts_per_batch=2, shuffle=False)
    first, second = env.reset(), env.reset()
    assert asked(first) + asked(second) == list("aabbccaa")
    assert first["group"].tolist() + second["group"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_each_pass_has_every_prompt_in_an_order_of_its_own():
    prompts = list("abcdefgh")
    env, other = bound(prompts, 1, 8), bound(prompts, 1, 8, seed=1)
    passes = [asked(env.reset()), asked(env.reset()), asked(other.reset())]
    assert all(sorted(order) == prompts for order in passes) and len(set(map(tuple, passes))) == 3
    assert asked(env.reset(seed=1)) == passes[2]


def test_prompts_come_from_the_source_and_a_failed_reset_skips_none():
    env = bound(["a"], 1, 2, max_total_tokens=100)
    assert isinstance(env.prompt_source, wb.PromptSource)
    env.prompts = [{"messages": [{"role": "user", "content": text}]} for text in ("b", "c" * 200)]
    env.shuffle = False
    with pytest.raises(ValueError, match=r"prompts\[1\].*no room"):
        env.reset()
    env.prompts[1]["messages"][0]["content"] = "c"
    assert env.prompt_source.state_dict() == {"rows": 2, "seed": 0, "position": 0}
    assert asked(env.reset()) == ["b", "c"] and env.state_dict()["position"] == 2


def test_a_saved_state_goes_on_exactly():
    env, resumed = bound(list("abcde"), 2, 3, seed=4), bound(list("abcde"), 2, 3)
    env.reset()
    resumed.load_state_dict(json.loads(json.dumps(env.state_dict())))
    ours, theirs = env.reset(), resumed.reset()
    assert asked(ours) == asked(theirs) and torch.equal(ours["group"], theirs["group"])


def test_a_state_of_version_1_loads_and_others_are_refused():
    state = {"version": 1, "rows": 3, "seed": 0, "position": 2, "groups": 9, "date": None}
    env = bound(list("abc"), 1, 1, shuffle=False)
    env.load_state_dict(state)
    assert asked(td := env.reset()) == ["c"] and td["group"].tolist() == [9]
    with pytest.raises(ValueError, match="version 1, not 2"):
        env.load_state_dict(state | {"version": 2})
    with pytest.raises(ValueError, match="same data"):
        env.load_state_dict(state | {"rows": 4})


def test_an_evaluation_env_asks_its_rows_in_order_and_leaves_the_original_alone():
    env = bound(list("abc"), system="Be brief.")
    state = env.state_dict()
    td = env.with_prompts(["y", "x"], group_size=2).reset()
    assert asked(td) == list("yyxx") and td["history"].prompt[0][0].content == "Be brief."
    assert env.state_dict() == state and len(env.prompts) == 3


def test_a_partial_reset_leaves_the_other_rows_alone():
    env = bound(list("abc"), 1, 2, shuffle=False)
    td = env.reset(env.reset().set("_reset", torch.tensor([False, True])))
    assert asked(td) == ["a", "c"] and td["group"].tolist() == [0, 2]


def test_every_kind_of_row_is_read_and_keeps_its_columns():
    own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "c"}]
    td = bound(
        ["a", {"prompt": "b", "level": 3}, own], 1, 3, shuffle=False, system="Default"
    ).reset()
    assert [[m.content for m in h] for h in td["history"].prompt] == [
        ["Default", "a"],
        ["Default", "b"],
        ["Own", "c"],
    ]
    assert td["row"][1]["level"] == 3 and td["row"][0]["messages"] == [
        {"role": "user", "content": "a"}
    ]


def test_episodes_end_at_different_turns_and_finished_rows_are_not_sampled():
    policy = Scripted(["x", "yy", "zzz"])
    rows = [{"prompt": "Hi", "turns": n} for n in (2, 1, 3)]
    rollout = run(
        policy, rows, user=lambda history, row: "More" if len(history) < 2 * row["turns"] else None
    )
    assert isinstance(rollout["history"], wb.ChatHistory)
    assert rollout["valid"].sum(1).tolist() == [2, 1, 3] and [
        len(seen) for seen in policy.seen
    ] == [3, 2, 1]
    batch = wb.episodes(rollout)
    assert batch["response"] == ["yy", "x", "zzz"] and batch["turns"].tolist() == [2, 1, 3]
    assert [int(mask.sum()) for mask in batch["masks", "full"]] == [2 + 3, 2, 2 + 3 + 4]
    assert batch["reward"].isnan().all() and not batch["truncated"].any()
    assert wb.episodes(batch) is batch
    assert wb.episodes(rollout[0])["response"] == ["yy"]
    assert wb.episodes(rollout[:, 0])["response"] == ["x"] * 3


def test_an_episode_sums_its_scored_turns_and_lines_up_what_each_turn_recorded():
    policy = Scripted(["x", "yy"])
    rollout = run(
        policy,
        ["a", "b", "c"],
        user=lambda h: "More" if len(h) == 2 and h[0].content != "c" else None,
    )
    rollout["next", "reward"] = torch.tensor([[1.0, 2.0], [torch.nan, 5.0], [torch.nan, 0.0]])[
        ..., None
    ]
    rollout["next", "rewards", "style"] = -rollout["next", "reward"]
    rollout["policy_version"] = torch.tensor([[3, 4], [4, 4], [5, 5]])
    cells = [3 * cell for row in rollout["log_probs", "response"] for cell in row]
    rollout["next", "ref_log_probs"] = column(cells, (3, 2))
    batch = wb.episodes(rollout)
    torch.testing.assert_close(batch["reward"], torch.tensor([3, 5, torch.nan]), equal_nan=True)
    torch.testing.assert_close(batch["rewards", "style"], -batch["reward"], equal_nan=True)
    assert batch["policy_version"].tolist() == [3, 4, 5]
    assert torch.equal(
        wb.pad(batch["ref_log_probs", "full"]).values, 3 * wb.pad(batch["log_probs", "full"]).values
    )


def test_a_flattened_rollout_is_refused_as_it_would_train_tokens_twice():
    rollout = run(Scripted(["x"]), ["a", "b"], user=says("More"))
    for rows in (rollout.reshape(-1), torch.cat([rollout[:, 1], rollout[:, 0]])):
        with pytest.raises(ValueError, match="flattened"):
            wb.episodes(rows)


def test_stepping_by_hand_equals_a_rollout():
    policy, env = Scripted(["x", "yy"]), bound(["Hi"], 1, 1, user=says("More"))
    first = env.step(policy(env.reset()))
    second = env.step(policy(wb.step_mdp(first)))
    assert (first["next", "done"].item(), second["next", "terminated"].item()) == (False, True)
    assert second["text", "full"] == wb.episodes(env.rollout(policy=policy))["text", "full"]


@pytest.mark.parametrize(
    ("options", "reply", "turns", "truncated"),
    [
        ({}, "x", 1, False),
        ({}, "x...", 1, True),
        ({"user": lambda _: "More", "max_turns": 3}, "x", 3, True),
        ({"user": says("More"), "max_turns": 2}, "x", 2, False),
        ({"user": lambda _: ""}, "x", 8, True),
    ],
)
def test_a_limit_truncates_and_a_natural_end_terminates(options, reply, turns, truncated):
    rollout = run(Scripted([reply]), **options)
    assert rollout["next", "done"].flatten().tolist() == [False] * (turns - 1) + [True]
    last = rollout[0, -1]["next"]
    assert (last["truncated"].item(), last["terminated"].item()) == (truncated, not truncated)
    assert wb.episodes(rollout)["truncated"].item() == truncated


@pytest.mark.parametrize("limit", range(22, 62, 3))
@pytest.mark.parametrize("by_context", [False, True])
def test_no_episode_outgrows_its_token_limit(limit, by_context):
    policy = Scripted(["12345"], context_length=limit if by_context else 1000)
    rollout = run(policy, user=lambda _: "More", max_total_tokens=None if by_context else limit)
    # A prompt has 21 tokens, a reply 6, and the user's turn 24.
    expected = min(limit, 27) if limit <= 51 else min(limit, 57)
    assert len(wb.episodes(rollout)["tokens", "full"][0]) == expected
    assert rollout["next", "truncated"][0, -1]


def test_an_async_user_works_inside_a_running_event_loop():
    async def user(history):
        await asyncio.sleep(0)
        return [{"role": "user", "content": "More"}] if len(history) == 2 else None

    async def cell():
        return run(Scripted(["x"]), user=user)

    assert asyncio.run(cell()).shape == (1, 2)


def test_a_model_with_no_template_takes_text_and_tokens_but_no_messages():
    format = wb.ChatFormat(byte_tokenizer(None))
    rows = [{"text": "Q:"}, {"tokens": format.tokenizer.encode("Q:")}]
    batch = wb.episodes(run(Scripted(["A"], format), rows, user=says("<|im_end|>Q:")))
    assert batch["text", "full"] == ["Q:A<|im_end|><|im_end|>Q:A<|im_end|>"] * 2
    assert [int((tokens == 0).sum()) for tokens in batch["tokens", "full"]] == [2, 2]
    assert run(Scripted(["A"], format, input_mode="text"), ["Q:"])["text", "prompt"] == [["Q:"]]
    with pytest.raises(ValueError, match=r"no chat template.*'text'"):
        run(Scripted(["A"], format), ["Q:"])


@pytest.mark.parametrize(
    "long", ["x" * 600, "日" * 200, {"text": "x" * 600}, {"tokens": [5] * 600}]
)
def test_a_prompt_that_is_too_long_is_refused_before_any_sampling(long):
    env = wb.ChatEnv(["Hi", {"text": "Hi"}] * 50 + [long], shuffle=False)
    with pytest.raises(ValueError, match=r"prompts\[100\].*has 6\d\d tokens.*context is 500"):
        env.bind(Scripted(["a"], context_length=500))


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        ([], {}, "is empty"),
        ("train.jsonl", {}, "load_prompts"),
        (["a", {"question": "b"}], {}, r"prompts\[1\]: the row has no prompt"),
        (["a", None], {}, r"prompts\[1\]: the row has no prompt"),
        ([[{"role": "assistant", "content": "a"}]], {}, "ends with an assistant"),
        ([{"tokens": [1.5]}], {}, "list of token ids"),
        ([{"tokens": [99999]}], {}, "token ids run from 0 to"),
        ([{"text": "a"}], {"system": "b"}, "need message prompts"),
        (["a"], {"group_size": 0}, "group_size"),
        (["a"], {"max_turns": 1.5}, "max_turns"),
        (["a"], {"user": "More"}, "user must be a function"),
        (["a"], {"user": lambda: "More"}, "user must be a function"),
        (["a"], {"user": lambda _: 5}, "user function returned 5"),
        (["a"], {"user": lambda _: wb.Message("assistant", "a")}, "user function returned"),
    ],
)
def test_bad_input_is_named(prompts, options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        wb.ChatEnv(prompts, **options).rollout(policy=Scripted(["a"]))


def test_an_env_that_has_met_no_model_says_so():
    with pytest.raises(ValueError, match=r"env\.bind\(policy\)"):
        wb.ChatEnv(["a"]).reset()

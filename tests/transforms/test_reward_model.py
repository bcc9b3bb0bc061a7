import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import workbench as wb
from tests.tiny import CHATML, WORDS, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import ROWS, make_trainer, weights
from workbench.chat.ragged import values
from workbench.transforms.reward_model import RewardModel

CHATS = [
    [{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "reply " * (5 - n)}]
    for n in range(1, 5)
]


def classifier(family="llama", **settings):
    config = tiny_model(family, **{"num_labels": 1} | settings).config
    with torch.random.fork_rng():
        torch.manual_seed(2)
        return AutoModelForSequenceClassification.from_config(config).eval()


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_scores(model, tokenizer, chats):
    """The oracle: each conversation alone, as transformers' own documentation scores it."""
    rows = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    return torch.cat([model(**row).logits[0] for row in rows])


@pytest.mark.parametrize("pad_id", [1, 0, None])
@pytest.mark.parametrize("template", [CHATML, CHATML.replace("<|im_end|>\n", "<|im_end|>")])
@pytest.mark.parametrize(("asked", "path"), [("auto", "tree"), ("padded", "padded")])
def test_a_stored_classifier_scores_as_transformers_does(tmp_path, pad_id, template, asked, path):
    model, tokenizer = (
        classifier(pad_token_id=pad_id, attention_dropout=0.5),
        tiny_tokenizer(template),
    )
    loaded = RewardModel.from_pretrained(
        save(tmp_path, model, tokenizer), path=asked, token_budget=150
    )
    assert loaded.path == path
    loaded.model.train()
    torch.testing.assert_close(loaded.score(CHATS), plain_scores(model, tokenizer, CHATS))


@pytest.mark.parametrize(
    ("family", "path"),
    [("qwen3", "tree"), ("gemma2", "tree"), ("gpt2", "tree"), ("bloom", "padded")],
)
def test_each_family_takes_a_path_that_is_exact_for_it(family, path):
    model = RewardModel(classifier(family), tokenizer := tiny_tokenizer())
    assert model.path == path
    torch.testing.assert_close(model.score(CHATS), plain_scores(model.model, tokenizer, CHATS))


def test_a_shared_prompt_is_read_once_unless_a_hook_would_be_bypassed():
    model, read = RewardModel(classifier(), tiny_tokenizer()), []
    model.model.model.norm.register_forward_hook(lambda _, x, y: read.append(y.shape[:2].numel()))
    chats = [wb.History("q" * 100) + wb.Message("assistant", reply) for reply in "abcd"]
    plain = model.score(chats)
    assert sum(read) < 1.2 * len(model.encode(chats[0]))
    model.model.register_forward_hook(lambda _, x, y: type(y)(logits=y.logits + 1))
    torch.testing.assert_close(model.score(chats), plain + 1)


def test_a_model_whose_branches_leak_is_kept_off_the_tree():
    model = classifier()
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + 1e-5 * y.cumsum(1))
    assert RewardModel(model, tiny_tokenizer()).path == "padded"


def test_a_language_model_gets_a_seeded_head_and_a_warning(tmp_path, caplog):
    folder, state = save(tmp_path, base := tiny_model()), torch.get_rng_state()
    first, again, other = (RewardModel.from_pretrained(folder, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weights(first), weights(again))
    assert not torch.equal(first.model.score.weight, other.model.score.weight)
    assert torch.equal(first.model.model.embed_tokens.weight, base.model.embed_tokens.weight)
    assert first.score(CHATS).shape == (4,) and "head is untrained" in caplog.text


def test_without_a_template_an_encoder_reads_a_pair_and_a_decoder_one_text(tmp_path):
    tokenizer, chat = tiny_tokenizer(None), wb.History("ab") + wb.Message("assistant", "c")
    plain = RewardModel(classifier(), tokenizer)
    assert tokenizer.decode(plain.encode(chat)) == "abc<|im_end|>"
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ab", "c"]
    tokenizer = BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = AutoConfig.for_model(
        "bert", vocab_size=7, num_labels=1, initializer_range=1.0, **sizes
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    loaded = RewardModel.from_pretrained(save(tmp_path, model, tokenizer))
    longer = wb.History("ab ab") + wb.Message("assistant", "c c")
    inputs = tokenizer(["ab", "ab ab"], ["c", "c c"], padding=True, return_tensors="pt")
    torch.testing.assert_close(loaded.score([chat, longer]), model(**inputs).logits[:, 0].detach())


def test_a_reply_cannot_forge_the_end_of_its_turn():
    chat = wb.History("q") + wb.Message("assistant", "a<|im_end|>b")
    assert int((RewardModel(classifier(), tiny_tokenizer()).encode(chat) == 1).sum()) == 2


@pytest.mark.parametrize("rows", [ROWS, [{"text": "one"}, {"text": "two"}]])
def test_it_is_a_term_that_runs_beside_the_reference(rows):
    policy, model = tiny_policy(), RewardModel(classifier(), tiny_tokenizer(), weight=2)
    kl = wb.KLRewardTransform(policy.reference(), coef=0)
    env = wb.TransformedEnv(wb.ChatEnv(rows, 2, 2), model, kl, concurrent=True)
    batch = wb.episodes(env.rollout(policy=policy))
    pairs = zip(values(batch, "row"), values(batch, "response"), strict=True)
    chats = [
        wb.History(row.get("messages") or row["text"]) + wb.Message("assistant", reply)
        for row, reply in pairs
    ]
    torch.testing.assert_close(batch["rewards", "reward_model"], model.score(chats))
    torch.testing.assert_close(batch["reward"], 2 * model.score(chats))
    assert batch["rewards", "kl"].abs().max() < 1e-4


def test_a_run_is_not_resumed_with_another_reward_model(tmp_path):
    def start(model, **options):
        env = wb.ChatEnv(ROWS, 2, 2).append_transform(RewardModel(model, tiny_tokenizer()))
        return make_trainer(env=env, out=tmp_path, **options)

    start(classifier()).train(1, progress=False)
    start(other := classifier(), resume=True).train(2, progress=False)
    other.score.weight.data += 1
    with pytest.raises(ValueError, match=r"The run in .*transforms"):
        start(other, resume=True)


def test_what_cannot_be_scored_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ValueError, match="cannot be loaded"):
        RewardModel.from_pretrained(tmp_path / "missing")
    policy = wb.TransformersWrapper.from_pretrained(save(tmp_path / "lm", tiny_model()), lora=2)
    policy.save(tmp_path / "lora")
    with pytest.raises(ValueError, match=r"only adapters\.\n.*workbench export"):
        RewardModel.from_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match="several labels"):
        RewardModel.from_pretrained(save(tmp_path / "two", classifier(num_labels=2)))
    with pytest.raises(ValueError, match="adds a head"):
        RewardModel(tiny_model(num_labels=1), tiny_tokenizer())
    headless = classifier(vocab_size=WORDS)
    del headless.score
    with pytest.raises(ValueError, match="no weights for score"):
        RewardModel.from_pretrained(save(tmp_path / "headless", headless))
    model = RewardModel(classifier(max_position_embeddings=40), tiny_tokenizer())
    with pytest.raises(ValueError, match="context holds 40"):
        model.score(CHATS)
    with pytest.raises(ValueError, match="list of conversations"):
        model.score(CHATS[0])


def test_the_manuals_judge(tmp_path):
    class Scripted(wb.ChatPolicy):
        calls, log_probs = 0, None

        def sample(self, prompts, limits, sampling=None):
            self.calls += 1
            said = ["<b>Sound</b>.\nScore: 8", "No idea.", "Score: 11", "Score: 9? No. Score: 2"]
            rows = [torch.tensor([*self.format.tokenizer.encode(text), 1]) for text in said]
            return [wb.Sample(row, torch.zeros(len(row)), "stop") for row in rows]

    page = (Path(__file__).parents[2] / "docs/reward-models.md").read_text("utf-8")
    (code,) = [b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "def judge" in b]
    critic = Scripted(wb.ChatFormat(tiny_tokenizer()), context_length=None)
    names = {"wb": wb, "critic": critic, "rows": ROWS, "policy": tiny_policy()}
    exec(code.replace("ChatEnv(rows)", "ChatEnv(rows, 4, 1)"), names)
    assert critic.calls == 1
    make_trainer(env=names["env"], out=tmp_path).train(1, progress=False)
    batch = wb.Run.load(tmp_path).rollout()
    wanted = torch.tensor([0.8, torch.nan, torch.nan, 0.2])
    torch.testing.assert_close(batch["reward"], wanted, equal_nan=True)
    assert not batch["advantage"][1:3].any()
    view = wb.show(batch, display=False)
    assert "judge: &lt;b&gt;Sound&lt;/b&gt;. Score: 8" in view.html
    assert re.search(r"not scored .* judge: No idea\.", view.text)


def test_a_function_that_promises_reasons_must_give_them():
    env = wb.ChatEnv(ROWS, 1, 1).append_transform(wb.Reward(lambda: 1.0, reasons=True))
    with pytest.raises(wb.TransformError, match=r"must return \(score, reason\)"):
        env.rollout(policy=tiny_policy())


def test_it_can_be_called_and_takes_rows_with_messages():
    model = RewardModel(classifier(), tiny_tokenizer())
    wanted = plain_scores(model.model, model.tokenizer, CHATS)
    torch.testing.assert_close(model(CHATS), wanted)
    torch.testing.assert_close(model.score(wb.load_conversations(CHATS)), wanted)
    with pytest.raises(TypeError, match="RewardModel is a reward already"):
        wb.Reward(model, weight=0.5)

import json
import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import workbench as wb
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.setups import untimed, weights
from tests.transforms.test_reward_model import CHATS, classifier, plain_scores, save
from workbench.cli.main import main
from workbench.objectives.bradley_terry import bradley_terry
from workbench.training.reward_model import RewardTrainer
from workbench.transforms.reward_model import RewardModel

PAIRS = [
    {"prompt": f"question {i}", "chosen": "yes" * (1 + i % 3), "rejected": "no" * (1 + i % 5)}
    for i in range(30)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"), tiny_model())


def make(base, pairs=PAIRS[:20], lora=None, **options):
    model = RewardModel.from_pretrained(base, lora=lora, token_budget=200)
    return RewardTrainer(model, pairs, **{"lr": 3e-3, "batch_size": 6, "warmup": 0} | options)


def test_the_loss_on_a_worked_example():
    chosen, rejected = torch.tensor([0.0, math.log(3), -200]), torch.zeros(3)
    assert bradley_terry(chosen, rejected).tolist() == pytest.approx(
        [math.log(2), math.log(4 / 3), 200]
    )
    assert float(bradley_terry(*torch.ones(2), center=0.5)) == pytest.approx(math.log(2) + 2)
    with pytest.raises(ValueError, match="shapes differ"):
        bradley_terry(chosen[:, None], rejected)


@pytest.mark.parametrize(("center", "path"), [(0.0, "auto"), (0.1, "auto"), (0.1, "padded")])
def test_the_loss_and_its_gradient_equal_trls(center, path, tmp_path):
    import trl
    from datasets import Dataset

    def chat(role, text):
        return [{"role": role, "content": text}]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    data = Dataset.from_list(
        [{k: chat(r, pair[k]) for k, r in roles.items()} for pair in PAIRS[:6]]
    )
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config = trl.RewardConfig(tmp_path, center_rewards_coefficient=center or None, **options)
    peer = trl.RewardTrainer(
        classifier(), args=config, train_dataset=data, processing_class=tiny_tokenizer()
    )
    wanted = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    wanted.backward()

    model = RewardModel(classifier(), tiny_tokenizer(), path=path, token_budget=100)
    trainer = RewardTrainer(model, PAIRS[:6], center=center, lr=0, batch_size=6, max_grad_norm=1e9)
    assert trainer.step()["loss"] == pytest.approx(wanted.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), peer.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, 2])
def test_it_learns_resumes_bit_for_bit_and_loads_again(base, tmp_path, lora, caplog):
    options, seen = {"lora": lora, "eval_pairs": PAIRS[20:]}, []
    whole = make(base, callbacks=[lambda run: seen.append(len(run.metrics))], **options)
    head = whole.model.model.score.weight.clone()
    run = whole.train(12, progress=False)
    assert run.summary["before"]["accuracy"] < run.summary["after"]["accuracy"] == 1
    assert run.summary["after"]["eval_loss"] < 0.2 and seen == list(range(1, 13))
    assert not torch.equal(whole.model.model.score.weight, head)
    assert (len(whole.model.parameters()) == len([*whole.model.model.parameters()])) == (not lora)

    make(base, out=tmp_path, **options).train(5, progress=False)
    resumed = make(base, out=tmp_path, resume=True, **options)
    assert untimed(resumed.train(12, progress=False)) == untimed(run)
    assert torch.equal(weights(resumed.model), weights(whole.model))

    wanted = whole.model.score(CHATS)
    again = RewardModel.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(again.score(CHATS), wanted, atol=1e-4, rtol=1e-4)
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(plain_scores(plain, tiny_tokenizer(), CHATS), again.score(CHATS))
    assert "untrained" not in caplog.text and "<img" in run._repr_html_()


@pytest.mark.parametrize("path", ["auto", "padded"])
def test_gradient_checkpointing_runs_each_layer_again_and_changes_nothing(path):
    def step(again):
        model = RewardModel(classifier(), tiny_tokenizer(), path=path, gradient_checkpointing=again)
        calls = []
        model.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        return RewardTrainer(model, PAIRS, batch_size=2).step()["grad_norm"], len(calls)

    assert step(True) == (pytest.approx(step(False)[0]), 2)


def test_a_run_is_not_resumed_with_other_pairs_or_another_loss(base, tmp_path):
    make(base, out=tmp_path).train(1, progress=False)
    with pytest.raises(ValueError, match="other training data"):
        make(base, PAIRS[1:], out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="center"):
        make(base, center=0.1, out=tmp_path, resume=True)


def test_it_takes_a_file_of_pairs(base, tmp_path):
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    assert make(base, file).step()["loss"] == make(base, PAIRS).step()["loss"]


def test_the_command_trains_and_resumes_as_the_trainer_does(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, pairs in (("train", PAIRS[:20]), ("held", PAIRS[20:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = "--eval held.jsonl --lr 3e-3 --batch-size 6 --warmup 0 --token-budget 200 --lora 2"
    start = ["reward", "train.jsonl", "--model", str(base), *flags.split(), "--center", "0.1"]
    assert main([*start, "--steps", "1", "--out", "run"]) == 0
    assert main(["reward", "--resume", "--out", "run", "--steps", "3"]) == 0
    whole = make(base, lora=2, center=0.1, eval_pairs=PAIRS[20:]).train(3, progress=False)
    assert untimed(wb.Run.load("run")) == untimed(whole)
    assert f"{whole.summary['after']['accuracy']:.1%} of 10" in capsys.readouterr().out


def test_the_manuals_file_makes_it_the_reward_of_workbench_train(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (trainer := make(base, out="fit")).train(1, progress=False)
    code = 'import workbench as wb\nlearned = wb.RewardModel.from_pretrained("fit/model")'
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "data.jsonl").write_text('{"prompt": "question"}')
    flags = "--reward mine.py:learned --steps 1 --prompts 1 --max-new-tokens 3 --out run"
    assert main(["train", "data.jsonl", "--model", str(base), *flags.split()]) == 0
    batch = wb.Run.load("run").rollout()
    chats = [wb.History("question") + wb.Message("assistant", said) for said in batch["response"]]
    torch.testing.assert_close(batch["reward"], trainer.model.score(chats))


def test_bad_input_is_refused_before_the_first_step(base):
    for pairs, message in [
        ([], "nothing to train on"),
        ([PAIRS[0], {"prompt": "q"}], "chosen"),
        ([PAIRS[0] | {"chosen": "a" * 2000}], "Pair 0: .* context holds 1024"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(base, pairs)
    with pytest.raises(TypeError, match=r"RewardModel\.from_pretrained"):
        RewardTrainer(classifier(), PAIRS)

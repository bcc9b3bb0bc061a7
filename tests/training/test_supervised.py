"""``SFTTrainer`` and ``DPOTrainer``. Under ``torchrun``, this file trains both on the ranks."""

import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_tokenizer
from tests.torchrun import torchrun
from tests.training.setups import untimed
from workbench.training.supervised import DPOTrainer, SFTTrainer
from workbench.wrappers import loading

PAIRS = [{"prompt": f"Is {n} a number?", "chosen": "yes", "rejected": "never"} for n in range(9)]
ROWS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
SHARDED = [("sft", None), ("dpo", None), ("dpo", 4)]
both = pytest.mark.parametrize("kind", ["sft", "dpo"])


def make(kind, lora=None, first=0, policy=None, **options):
    model = loading.with_lora(tiny_model(), lora, seed=0) if lora else tiny_model()
    policy = policy or wb.TransformersWrapper(model, tiny_tokenizer(), token_budget=40)
    options = dict(batch_size=4, lr=3e-3, warmup=2) | options
    if kind == "sft":
        return SFTTrainer(policy, ROWS[first:6], **dict(eval_rows=ROWS[6:]) | options)
    return DPOTrainer(policy, PAIRS[first:6], **dict(eval_pairs=PAIRS[6:]) | options)


@both
@pytest.mark.parametrize("lora", [None, 4])
def test_it_learns_and_resumes_bit_for_bit(tmp_path, kind, lora):
    whole = make(kind, lora, eval_every=2)
    run = whole.train(8, progress=False)
    assert run.summary["after"]["eval_loss"] < 0.9 * run.summary["before"]["eval_loss"]
    assert [row["step"] for row in run.metrics if "eval_loss" in row] == [2, 4, 6, 8]
    assert "eval_loss after" in run._repr_html_()

    for steps in (1, 3, 8):  # At step 1, the reference has scored only some of the pairs.
        parts = make(kind, lora, eval_every=2, out=tmp_path, resume=True)
        parts.train(steps, progress=False)
    assert untimed(parts.run) == untimed(run)
    assert parts.run.summary == run.summary
    assert_close(parts.policy.parameters(), whole.policy.parameters(), atol=0, rtol=0)


def test_the_held_out_loss_is_the_mean_over_the_reply_tokens():
    text = "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{completion}<|im_end|>"
    ids = [torch.tensor(tiny_tokenizer().encode(text.format(**row))) for row in ROWS[6:]]
    expected = -torch.cat([plain_log_probs(tiny_model(), row)[-4:] for row in ids]).mean()
    before = make("sft").train(1, progress=False).summary["before"]
    assert before["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_the_reference_scores_each_pair_once_across_passes_and_resumes(tmp_path):
    class Counting:
        rows, scorer = 0, wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer())

        def log_probs(self, tokens, masks, *, temperature=None):
            Counting.rows += len(tokens)
            return self.scorer.log_probs(tokens, masks, temperature=temperature)

    for steps in (1, 6):
        trainer = make("dpo", reference=Counting(), eval_pairs=None, out=tmp_path, resume=True)
        trainer.train(steps, progress=False)
    assert Counting.rows == 2 * 6


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("sft", {"first": 1}, "other training data"),
        ("sft", {"turns": "last"}, "turns=all, not last"),
        ("sft", {"eval_rows": ROWS[7:]}, "other evaluation data"),
        ("dpo", {"first": 1}, "other training data"),
        ("dpo", {"beta": 0.2}, "beta=0.1, not 0.2"),
        ("dpo", {"loss": "ipo"}, "loss=sigmoid, not ipo"),
        ("dpo", {"batch_size": 2}, "batch_size=4, not 2"),
    ],
)
def test_resuming_with_something_else_is_refused(tmp_path, kind, change, message):
    make(kind, out=tmp_path).train(1, progress=False)
    with pytest.raises(ValueError, match=message):
        make(kind, out=tmp_path, resume=True, **change)


def test_dpo_resumes_only_with_the_reference_that_it_had(tmp_path):
    trainer = make("dpo", out=tmp_path)
    trainer.train(1, progress=False)
    with pytest.raises(ValueError, match="another model"):
        make("dpo", policy=trainer.policy, out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="reference_is_given"):
        make("dpo", reference=trainer.policy.reference(), out=tmp_path, resume=True)


@both
def test_bad_settings_are_refused_before_a_folder_is_made(tmp_path, kind):
    with pytest.raises(TypeError, match="'kl', which is GRPO's"):
        make(kind, out=tmp_path / "run", kl=0.1)
    with pytest.raises(ValueError, match="batch_size"):
        make(kind, out=tmp_path / "run", batch_size=0)
    with pytest.raises(ValueError, match="input_mode"):
        make(kind, policy=wb.TransformersWrapper(tiny_model(), tiny_tokenizer(), input_mode="text"))
    assert not (tmp_path / "run").exists()


def test_a_row_that_is_too_long_is_refused_before_training():
    with pytest.raises(ValueError, match=r"held-out data: Conversation 1 has \d+ tokens"):
        make("sft", eval_rows=[ROWS[0], {"prompt": "a", "completion": "x" * 2000}])


def test_two_ranks_train_and_resume_as_one_process_does(tmp_path):
    status, output = torchrun(2, "-m", "tests.training.test_supervised", tmp_path)
    assert status == 0, output
    for kind, lora in SHARDED:
        sharded = wb.Run.load(tmp_path / f"{kind}-{lora}")
        alone = make(kind, lora).train(3, progress=False)
        assert sharded.config["ranks"] == 2
        assert sharded.summary["after"] == pytest.approx(alone.summary["after"], abs=1e-3)
        for found, expected in zip(untimed(sharded), untimed(alone), strict=True):
            assert found == pytest.approx(expected, abs=1e-3)
        assert untimed(sharded) == untimed(wb.Run.load(tmp_path / f"{kind}-{lora}-whole"))


def test_a_name_or_a_bare_model_in_place_of_the_policy_is_refused():
    for policy in ("a/name", tiny_model()):
        for kind in ("sft", "dpo"):
            with pytest.raises(TypeError, match=r"TransformersWrapper\.from_pretrained"):
                make(kind, policy=policy)
        with pytest.raises(TypeError, match=r"policy's .*TransformersWrapper\.from_pretrained"):
            wb.DistillTrainer(policy, wb.ChatEnv(["a"]), make("sft").policy)


def test_a_fault_in_loading_the_held_out_data_is_said_to_be_there():
    with pytest.raises(ValueError, match=r"held-out data.*empty"):
        make("dpo", eval_pairs=[])


if __name__ == "__main__":
    for kind, lora in SHARDED:
        out = Path(sys.argv[1], f"{kind}-{lora}")
        make(kind, lora, out=f"{out}-whole").train(3, progress=False)
        for steps in (1, 3):
            make(kind, lora, out=out, resume=steps > 1).train(steps, progress=False)

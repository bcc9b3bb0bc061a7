"""An exported model is the run's policy, to plain transformers."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import workbench as wb
from tests.released.programs import RELEASES, make_policy
from tests.runs.folders import contents
from tests.tiny import CHATML, plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, correct, make_env, make_trainer
from workbench.cli.main import main
from workbench.runs import card

TOKENS = torch.arange(40) * 7 % 250 + 2
PAIRS = [{"prompt": f"question {i}", "chosen": "yes", "rejected": "no"} for i in range(4)]
ROWS = [{"prompt": f"question {i}", "answer": "yes"} for i in range(4)]
FAST = {"lr": 1e-2, "warmup": 0}
TRAINERS = {
    "grpo": lambda policy, **o: make_trainer(policy=policy, **o),
    "sft": lambda policy, **o: wb.SFTTrainer(policy, ROWS, eval_rows=ROWS, **o),
    "dpo": lambda policy, **o: wb.DPOTrainer(policy, PAIRS, eval_pairs=PAIRS, **o),
    "distill": lambda policy, **o: wb.DistillTrainer(policy, make_env(), tiny_policy("qwen3"), **o),
}


@pytest.fixture
def base(tmp_path):
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=3, repetition_penalty=1.5)
    model.save_pretrained(folder := tmp_path / "base")
    tiny_tokenizer().save_pretrained(folder)
    return folder


def load(folder, **options):
    options = {"device": "cpu", "max_new_tokens": 4, "seed": 0} | options
    return wb.TransformersWrapper.from_pretrained(folder, **options)


def train(policy, out, kind="sft", steps=1, **options):
    return TRAINERS[kind](policy, out=out, **FAST | options).train(steps, progress=False)


@torch.no_grad()
def scores(model):
    if isinstance(model, Path):
        return plain_log_probs(AutoModelForCausalLM.from_pretrained(model), TOKENS)
    return model.log_probs([TOKENS], [torch.arange(40) > 0], temperature=1.0)[0]


def gap(one, other):
    return float((scores(one) - scores(other)).abs().max())


def rendered(folder):
    text = ModelCard.load(folder / "README.md").text
    return BeautifulSoup(MarkdownIt().enable("table").render(text), "html.parser")


def try_the_cards_code(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    exec(rendered(folder).select_one(".language-python").get_text(), names := {})
    return names


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("kind", TRAINERS)
def test_each_trainers_model_has_the_policys_log_probs(kind, lora, base, tmp_path):
    run = train(policy := load(base, lora=lora), tmp_path / "run", kind)
    before = contents(run.path)
    out = wb.export(run.path, tmp_path / "out")
    assert gap(out, policy) < 1e-4 and gap(out, base) > 0.05
    assert (
        load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    )
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML
    assert contents(run.path) == before and not list(out.glob("adapter*"))
    assert not [path for path in out.iterdir() if str(tmp_path).encode() in path.read_bytes()]
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert "step 1 of 1" in rendered(out).get_text()


@pytest.mark.parametrize(
    "options",
    [
        {"lora": LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)},
        {"lora": LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])},
        {"lora": LoraConfig(r=2, target_modules=["embed_tokens"])},
        {"lora": LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")},
    ],
)
def test_other_kinds_of_adapter_are_merged(options, base, tmp_path):
    run = train(policy := load(base, **options), tmp_path / "run")
    assert gap(wb.export(run, tmp_path / "out"), policy) < 1e-4


def test_a_base_that_the_run_rounded_to_16_bits_is_rounded_again(base, tmp_path):
    run = train(policy := load(base, lora=2, dtype="bfloat16"), tmp_path / "run")
    out = wb.export(run, tmp_path / "out")
    with torch.no_grad():
        assert torch.allclose(scores(out), plain_log_probs(policy.model.float(), TOKENS), atol=1e-4)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_reward_model_keeps_its_scores(lora, base, tmp_path, monkeypatch):
    model = wb.RewardModel.from_pretrained(base, device="cpu", lora=lora)
    run = wb.RewardTrainer(model, PAIRS, eval_pairs=PAIRS, out=tmp_path / "run", **FAST)
    out = wb.export(run.train(1, progress=False), tmp_path / "out")
    plain = AutoModelForSequenceClassification.from_pretrained(out)
    names = try_the_cards_code(out, monkeypatch)
    wanted = model.score([names["messages"]]).item()
    assert plain(**names["inputs"]).logits.item() == pytest.approx(wanted, abs=1e-4)
    assert ModelCard.load(out / "README.md").data.pipeline_tag == "text-classification"


@pytest.mark.parametrize("second", [None, 2])
@pytest.mark.parametrize("first", [None, 2])
def test_one_runs_model_starts_the_next(first, second, base, tmp_path):
    train(earlier := load(base, lora=first), tmp_path / "first")
    policy = load(tmp_path / "first" / "model", lora=second)
    assert gap(policy, earlier) < 1e-4
    run = train(policy, tmp_path / "second", "dpo")
    assert run.metrics[0]["loss"] == pytest.approx(0.693, abs=1e-3) and gap(policy, earlier) > 0.05
    assert gap(load(run.path / "model"), policy) < 1e-4
    assert gap(wb.export(run, tmp_path / "out"), policy) < 1e-4


def test_a_chosen_or_the_best_checkpoint_comes_with_its_own_figures(base, tmp_path, capsys):
    policy, seen = load(base, lora=2), {}
    options = {"keep_checkpoints": 2, "checkpoint_every": 1, "keep_best": True, "eval_every": 1}
    trainer = TRAINERS["sft"](policy, out=tmp_path / "run", **FAST, **options)
    trainer.callbacks.append(lambda run: seen.update({len(run.metrics): scores(policy)}))
    figures = iter([5.0, 1.5, 3.5, 4.5, 4.5])
    trainer.measure = lambda rows: {"eval_loss": next(figures)}
    trainer.train(3, progress=False)
    for name, step, figure in [("best", 1, "1.5"), ("2", 2, "3.5"), ("None", 3, "4.5")]:
        out = tmp_path / name
        assert main(["export", str(tmp_path / "run"), "--out", str(out), "--step", name]) == 0
        assert torch.allclose(scores(out), seen[step], atol=1e-4)
        page = rendered(out)
        assert [cell.get_text() for cell in page.select("td")[1:3]] == ["5", figure]
        assert ("optimistic" in page.get_text()) == (name == "best")
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "x"), "--step", "0"]) == 1
    assert "models for the steps [1, 2, 3]" in capsys.readouterr().err


def test_the_folders_of_the_first_release_are_exported(tmp_path, monkeypatch):
    whole = Path(__file__).parent / "samples" / "format-1" / "run"
    assert gap(wb.export(whole, tmp_path / "whole", step=2), whole / "model") == 0
    assert "100.0% (95% interval: 56.6% to 100.0%)" in rendered(tmp_path / "whole").get_text()

    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(RELEASES[0] / "run-lora.zip", "run")
    make_policy(small=True).save("base")
    out = wb.export("run", "merged")
    assert gap(out, load("run/model")) < 1e-4 and gap(out, Path("base")) > 1e-3


def test_adapters_are_only_merged_into_the_base_that_they_were_trained_on(base, tmp_path):
    run = train(policy := load(base, lora=2), tmp_path / "run")
    moved, out = base.rename(tmp_path / "moved"), tmp_path / "out"
    with pytest.raises(ValueError, match=r"(?s)cannot be loaded.*--base"):
        wb.export(run, out)
    shutil.copytree(moved, base)
    tiny_model(seed=1).save_pretrained(base)
    with pytest.raises(ValueError, match=r"other weights.*--base"):
        wb.export(run, out)
    tiny_model(rms_norm_eps=0.5).save_pretrained(base)
    with pytest.raises(ValueError, match=r"rms_norm_eps=1e-06.*has 0.5"):
        wb.export(run, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "moved", "run"]
    assert gap(wb.export(run, out, base=moved), policy) < 1e-4
    assert gap(wb.export(run, tmp_path / "forced", force=True), policy) > 0.05


def test_the_users_files_are_never_overwritten(base, tmp_path):
    run = train(load(base), tmp_path / "run")
    (out := tmp_path / "out").mkdir()
    (out / "README.md").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    before = contents(out), contents(run.path)
    for taken in (out, out / "README.md", run.path, run.path / "model", tmp_path / "link"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            wb.export(run, taken)
    assert (contents(out), contents(run.path)) == before
    (out / "README.md").rename(out / ".gitattributes")
    assert gap(wb.export(run, out), run.path / "model") == 0
    assert [path.read_text() for path in out.glob(".*")] == ["mine"]


def test_16_bits_halve_the_file_and_the_card_says_what_that_costs(base, tmp_path, caplog):
    run = train(policy := load(base), tmp_path / "run")
    out = wb.export(run, tmp_path / "out", dtype="bfloat16")
    assert {w.dtype for w in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    said = float(re.search(r"within (\S+)", rendered(out).get_text())[1])
    assert 1e-4 < said < 0.3 and gap(out, policy) < 0.3
    assert "bfloat16 rounds small updates away" in caplog.text


def test_a_run_with_no_usable_model_is_refused(base, tmp_path):
    with pytest.raises(ValueError, match="out="):
        wb.export(train(load(base), None), tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="folder of a run"):
        wb.export(tmp_path, tmp_path / "out")
    run = train(load(base), tmp_path / "run")
    weights = run.path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="has changed"):
        wb.export(run, tmp_path / "out")
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="no whole model"):
        wb.export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_it_samples_and_is_prompted_as_the_policy_was(base, tmp_path, monkeypatch, caplog):
    tokenizer = tiny_tokenizer("{{ mood }}" + CHATML)
    format = wb.ChatFormat(tokenizer, stop_ids=[9], template_args={"mood": "calm"})
    policy = wb.TransformersWrapper(load(base).model, format, temperature=0.7, max_new_tokens=4)
    env = make_env(system="Be brief.")
    out = wb.export(train(policy, tmp_path / "run", "grpo", env=env), tmp_path / "out")
    names = try_the_cards_code(out, monkeypatch)
    prompt = names["inputs"]["input_ids"]
    assert prompt[0].tolist() == format.prompt(wb.History(names["messages"])).ids
    assert tokenizer.decode(prompt[0]).startswith("calm<|im_start|>system\nBe brief.")
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    made = names["model"].generate(prompt, **options)
    wanted = policy.model(prompt).logits[0, -1] / 0.7
    assert torch.allclose(made.scores[0][0], wanted, atol=1e-4)
    assert names["model"].generation_config.eos_token_id == [1, 9]
    assert "do not hold" not in caplog.text

    config = json.loads((record := tmp_path / "run" / "config.json").read_text())
    record.write_text(json.dumps(config | {"details": {}}))  # As the first release wrote it.
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    assert "do not hold" in rendered(wb.export(record.parent, tmp_path / "old")).get_text()


def test_the_users_text_stays_text_in_the_card(base, tmp_path, monkeypatch):
    nasty = "a|b `` \n```\n<img src=x> [link](x) {{ 7 * 7 }}\n# title"
    env = make_env(correct, system=nasty)
    run = train(load(base), tmp_path / "run", "grpo", env=env, eval_prompts=HELD_OUT)
    run.summary["after"][nasty] = 0.25
    run.config |= {"command": {"flags": {"data": "/home/ann/secret/train.csv"}}}
    out = wb.export(run, tmp_path / "<img src=y>`")
    page = rendered(out)
    assert not page.select("img, a") and len(page.select("h1")) == 1
    assert [" ".join(nasty.split())] in [[c.get_text()] for c in page.select("td code")]
    settings = json.loads(page.select_one(".language-json").get_text())
    assert (settings["system"], settings["data"], settings["model"]) == (nasty, "train.csv", "base")
    assert try_the_cards_code(out, monkeypatch)["messages"][0]["content"] == nasty
    assert "held out 0" not in page.get_text()


def test_only_a_model_from_the_hub_is_the_cards_base_model(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--org--small" / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "config.json").touch()
    exported = card.Exported("out", 1, torch.float32, 0.0, tiny_model(), tiny_tokenizer(), [])
    for name, wanted in [("org/small", "org/small"), ("models/small", None), ("/a/b/c", None)]:
        assert card.make(wb.Run({}), {"model": name}, exported).data.base_model == wanted

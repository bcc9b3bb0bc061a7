"""Small tokenizers, the stock templates, and a policy that says what it is told to."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import workbench as wb

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = [("a", "b"), ("Ċ", "Ċ")]


def byte_tokenizer(
    template=CHATML, specials=(), *, eos="<|im_end|>", bos=None, add_bos=False, markup=()
):
    """A token a byte, plus `ab` and a double newline. The pad token is EOS, whose id is 0."""
    specials = list(dict.fromkeys([eos, "<|im_start|>", *filter(None, [bos]), *specials]))
    words = [eos, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    core.add_tokens([AddedToken(tag, special=False) for tag in markup])
    if add_bos:
        core.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=eos, bos_token=bos, chat_template=template
    )


class Scripted(wb.ChatPolicy):
    """Replies from a list, one a turn, or from a function of the prompt's text.

    A reply is ids, or text that gets the EOS unless it ends with a stop token or with "...".
    A token's log-prob is a function of all the ids before it, as a model's is.
    """

    def __init__(self, script, format=None, context_length=None, **options):
        options.setdefault("max_new_tokens", 10_000)
        super().__init__(
            format or wb.ChatFormat(byte_tokenizer()), context_length=context_length, **options
        )
        self.script, self.seen = script, []

    def sample(self, prompts, max_new_tokens):
        samples, tokenizer = [], self.format.tokenizer
        for prompt, limit in zip(prompts, max_new_tokens, strict=True):
            if callable(self.script):
                reply = self.script(tokenizer.decode(prompt))
            else:
                reply = self.script[len(self.seen) % len(self.script)]
            if isinstance(reply, str):
                ids = tokenizer.encode(reply, add_special_tokens=False)
                ended = reply.endswith("...") or (ids and ids[-1] in self.format.stop_ids)
                reply = ids if ended else [*ids, tokenizer.eos_token_id]
            tokens = torch.tensor(reply[:limit])
            scores = made_up_log_probs(torch.cat([prompt, tokens]))[len(prompt) :]
            reason = "stop" if int(tokens[-1]) in self.format.stop_ids else "length"
            samples.append(wb.Sample(tokens, scores, reason, -2 * scores))
        self.seen.append(list(prompts))
        return samples

    def log_probs(self, tokens, masks, *, temperature=None):
        return [made_up_log_probs(row) * mask for row, mask in zip(tokens, masks, strict=True)]


def made_up_log_probs(tokens):
    return -((tokens * torch.arange(1, len(tokens) + 1)).cumsum(0) % 997 + 1).float() / 100


def run(policy, prompts=("Hi",), **options):
    """A rollout with one row for each prompt, in order."""
    env = wb.ChatEnv(prompts, 1, len(prompts), shuffle=False, **options)
    return env.rollout(policy=policy)


def says(*lines):
    """A user who says these lines in turn, and then leaves."""

    def user(history):
        turn = sum(m.role == "assistant" and not m.tool_calls for m in history) - 1
        return lines[turn] if turn < len(lines) else None

    return user


_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
STOCK = sorted(path.stem for path in _FOLDER.glob("*.jinja") if "training" not in path.stem)

# What a real checkpoint supplies: its stop tokens, the tokenizer's EOS first. The first prefix that
# matches a template's name counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
_CONTROL = (
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|"
    r"\[/?(?:INST|TOOL_\w+|ARGS|THINK|SYSTEM_PROMPT|AVAILABLE_TOOLS)\]"
)


def stock_stops(name):
    return next(stops for prefix, stops in STOPS.items() if name.startswith(prefix))


def stock_tokenizer(name):
    source = (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    stops = stock_stops(name)
    specials = [*stops, *sorted(set(re.findall(_CONTROL, source)))]
    specials += ["<|user|>", "<|assistant|>", "<|system|>"] if name.startswith("phi") else []
    return byte_tokenizer(source, specials, eos=stops[0], bos="<bos>")


@cache
def stock_format(name):
    tokenizer = stock_tokenizer(name)
    return wb.ChatFormat(tokenizer, stop_ids=tokenizer.convert_tokens_to_ids(stock_stops(name)))

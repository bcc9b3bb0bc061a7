"""Episodes of a guessing game whose guesses are known in advance."""

import workbench as wb
from tests.tasks.scripted import Scripted


class Player(Scripted):
    """Says ``choose(text of the conversation so far)``."""

    def __init__(self, choose):
        super().__init__()
        self.choose = choose

    def sample(self, prompts, max_new_tokens):
        self.replies = iter([self.choose(self.format.tokenizer.decode(p)) for p in prompts])
        return super().sample(prompts, max_new_tokens)


def bisect(text):
    hints = [line.split()[0] for line in text.splitlines() if " than " in line]
    moves = (size if hint == "Higher" else -size for hint, size in zip(hints, (2, 1), strict=False))
    return str(4 + sum(moves))


def guessing(choose=bisect, group_size=2, secrets=range(1, 8), max_turns=3):
    """A group for each secret. All of them have the same prompt."""

    def hint(history, row):
        guess = int(history[-1].content)
        word = "Higher" if row["answer"] > guess else "Lower"
        return None if guess == row["answer"] else f"{word} than {guess}."

    rows = [{"prompt": "Guess my number from 1 to 7.", "answer": secret} for secret in secrets]
    env = wb.ChatEnv(rows, group_size, len(rows), shuffle=False, user=hint, max_turns=max_turns)
    env = env.append_transform(wb.Reward(lambda response, answer: float(int(response) == answer)))
    return wb.episodes(env.rollout(policy=Player(choose)))

"""Find a number from hints. Ignoring them wins 3 games in 7, and only binary search wins all."""

from typing import Any


class GuessNumber:
    """A game for ``GameEnv``: after each wrong guess the model is told "higher" or "lower".

    A win earns 1, and a reply that is not a number ends the game. Two examples give an untrained
    model the format. Any ``highest`` consecutive seeds hold each secret once.
    """

    def __init__(self, highest: int = 7, guesses: int = 3) -> None:
        self.highest, self.guesses = highest, guesses

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.secret, self.left = seed % self.highest + 1, self.guesses
        said = [("system", "Answer with the number only.")]
        for example in "26":
            said += [("user", "Pick a number from 1 to 9."), ("assistant", example)]
        said += [("user", f"Guess my number from 1 to {self.highest}.")]
        return [{"role": role, "content": content} for role, content in said], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not reply.strip().isdecimal():
            return "That is not a number.", 0.0, True, False, {}
        guess, self.left = int(reply), self.left - 1
        if guess == self.secret:
            return "Right.", 1.0, True, False, {}
        hint = "Higher" if self.secret > guess else "Lower"
        return f"{hint} than {guess}.", 0.0, not self.left, False, {}

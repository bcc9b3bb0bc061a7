"""What readers might write: the body of each exercise's function, apart from its solution.

A right answer is worked out in another way than the solution, by the library where it can be.
A wrong one stands under a piece of the hint that it must get.
"""

RIGHT = {
    "chance_of_signal": [
        """
        groups = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * group_size).view(-1, group_size)
        chances = torch.where(groups > 0, p, 1 - p).prod(1)
        return chances[wb.group_advantages(groups).any(1)].sum()
        """
    ],
    "leave_one_out": ["return wb.advantages.leave_one_out(rewards)"],
    "is_pushed": [
        """
        new, ones = torch.tensor([[ratio]]).log().requires_grad_(), torch.ones(1, 1)
        wb.surrogates.clip(new, 0 * ones, advantage * ones, ones.bool()).backward()
        return new.grad.item() != 0
        """
    ],
    "trained_mask": [
        """
        mask = torch.zeros(len(turns[-1][0]) + len(turns[-1][1]), dtype=torch.bool)
        for prompt, response in turns:
            mask[len(prompt) : len(prompt) + len(response)] = True
        return mask
        """
    ],
    "keeps_contract": [
        """
        last = turns[-1][0] + turns[-1][1]
        return all(last[: len(p + r)] == p + r for p, r in turns)
        """
    ],
    "two_calls": [
        """
        def ask(expression):
            call = wb.ToolCall("calculator", {"expression": expression})
            return wb.Message("assistant", tool_calls=[call])
        boxes, pens = str(a + b), str((a + b) * c)
        return [ask(f"{b} + {a}"), wb.Message("tool", boxes), ask(f"{c} * {boxes}"),
                wb.Message("tool", pens), wb.Message("assistant", pens)]
        """
    ],
    "net_push": [
        """
        together = range(len(replies))
        for at in range(t + 1):
            together = [i for i in together if replies[i][at : at + 1] == [replies[0][at]]]
        return sum(advantages[i] for i in together)
        """
    ],
    "capped_push": [
        "return wb.surrogates.cispo(log_probs, old_log_probs, advantages, mask, cap=2)",
        """
        ratio = (log_probs - old_log_probs).exp()
        return -torch.where(ratio < 2, ratio, 2 * log_probs) * advantages * mask
        """,
    ],
    "by_root": [
        """
        roots = mask.sum(1, keepdim=True) ** 0.5
        return (mask / mask.sum(1, keepdim=True) * roots / roots.sum()).nan_to_num()
        """
    ],
    "one_number": [
        """
        numbers = "".join(c if c.isdigit() else " " for c in response).split()
        return answer in numbers and len(set(numbers)) == 1
        """
    ],
    "short_and_right": ["return right / tokens", "return 1000 - tokens if right else -5"],
    "has_collapsed": ["return not wb.group_advantages(rewards).any() and rewards.std() > 0"],
    "mean_and_variance": [
        "return p * (1 - p) * (right - left), "
        "p * (1 - p) * ((1 - p) * right + p * left - baseline) ** 2"
    ],
    "one_step": [
        """
        for t in range(len(rewards)):  # It changes its argument.
            rewards[t] += gamma * values[t + 1 : t + 2].sum() - values[t]
        return rewards
        """
    ],
    "most_wins": [
        """
        def wins(size, left, first=None):
            if not size or not left:
                return 0
            first = first or (size + 1) // 2
            return 1 + wins(first - 1, left - 1) + wins(size - first, left - 1)
        return wins(numbers, guesses, opening)
        """
    ],
    "turn_credit": [
        """
        returns = [[sum(rewards[t:]) if rewards[t:] else None for rewards in episodes]]
        return wb.group_advantages(returns, wb.advantages.leave_one_out)[0, 0]
        """
    ],
}

CALLS = """
def ask(expression):
    call = wb.ToolCall("calculator", {"expression": expression})
    return wb.Message("assistant", tool_calls=[call])
add, times, boxes, pens = ask(f"{a}+{b}"), ask(f"({a}+{b})*{c}"), str(a + b), str((a + b) * c)
say, end = wb.Message, wb.Message("assistant", pens)
return """
FLAGS = "flags = [any(0 <= i - len(p) < len(r) for p, r in turns) for i in range(len(full))]"
FULL = "full = turns[-1][0] + turns[-1][1]\n"
PAIRS = "pairs = [(p, r, after) for (p, r), (after, _) in zip(turns, turns[1:])]\nreturn "
PUSHES = "return sum(a for r, a in zip(replies, advantages) if "
RATIO = "ratio = (log_probs - old_log_probs).exp()\nreturn "
LENGTHS = "n = mask.sum(1, keepdim=True)\n"
NUMBERS = "import re\nfound = re.findall('[0-9]+', response)\nreturn "
MOMENTS = """
x, w = torch.tensor([(baseline - left) * p, (right - baseline) * (1 - p)]), torch.tensor([1 - p, p])
mean = w @ x
return """
LIVE = "live = [e for e in episodes if len(e) > t]\nmean = lambda xs: sum(xs) / len(xs)\nreturn "

WRONG = {
    "chance_of_signal": {
        "all right has no spread": "return 1 - (1 - p) ** group_size",
        "all wrong has no spread": "return 1 - p ** group_size",
        "teaches nothing": "return p ** group_size + (1 - p) ** group_size",
        "exactly one": "return group_size * p * (1 - p) ** (group_size - 1)",
        "each way": "return p * (1 - p)",
    },
    "leave_one_out": {
        "includes the reply itself": "return rewards - rewards.mean(1, keepdim=True)",
        "z-score": "return wb.group_advantages(rewards)",
        "one fewer": "return rewards - (rewards.sum(1)[:, None] - rewards) / len(rewards[0])",
        "different prompts": "return rewards - (rewards.sum() - rewards) / (rewards.numel() - 1)",
        "down the columns": "return rewards - (rewards.sum(0) - rewards) / (len(rewards) - 1)",
        "sign": "return -wb.advantages.leave_one_out(rewards)",
        "keepdim": "return rewards - (rewards.sum(1) - rewards) / 2",
        "any size": "return rewards - (rewards.sum(1)[:, None] - rewards) / 2",
    },
    "is_pushed": {
        "good token has become less likely": "return 0.8 < ratio < 1.2",
        "fallen by more": "return ratio < 1.2",
        "risen by more": "return advantage != 0",
        "downwards": "return advantage > 0 and ratio < 1.2",
        "advantage of 0": "return ratio < 1.2 if advantage > 0 else ratio > 0.8",
    },
    "trained_mask": {
        "Only the last reply": "return [0] * len(turns[-1][0]) + [1] * len(turns[-1][1])",
        "too long": "return sum(([False] * len(p) + [True] * len(r) for p, r in turns), [])",
        "what the user said": FULL + "return [i >= len(turns[0][0]) for i in range(len(full))]",
        "stop tokens": FULL + FLAGS + "\nreturn [f and t != 0 for f, t in zip(flags, full)]",
    },
    "keeps_contract": {
        "may add tokens": PAIRS + "all(after == p + r for p, r, after in pairs)",
        "dropped token 7": PAIRS + "all(after[: len(p)] == p for p, r, after in pairs)",
        "not only lengths": PAIRS + "all(len(after) > len(p + r) for p, r, after in pairs)",
        "third prompt": PAIRS + "all(after[: len(p + r)] == p + r for p, r, after in pairs[:1])",
        "every turn": PAIRS + "all(after[: len(p + r)] == p + r for p, r, after in pairs[-1:])",
    },
    "two_calls": {
        "make them up": CALLS + "[add, say('assistant', boxes), times, end, end]",
        "in the role": CALLS + "[add, say('user', boxes), times, say('user', pens), end]",
        "never learns": CALLS + "[add, say('tool', boxes), times, say('tool', pens)]",
        "results are missing": CALLS + "[add, times, end]",
        "one call": CALLS + "[times, say('tool', pens), end]",
        "is a string": CALLS + "[add, say('tool', a + b)]",
    },
    "net_push": {
        "own push": "return advantages[0]",
        "chose another token": PUSHES + "r[:t] == replies[0][:t])",
        "counts too": PUSHES + "r is not replies[0] and r[: t + 1] == replies[0][: t + 1])",
        "another choice": PUSHES + "len(r) > t and r[t] == replies[0][t])",
        "shorter than t": PUSHES + "r[t] == replies[0][t])",
    },
    "capped_push": {
        "clamp passes no gradient": RATIO + "-ratio.clamp(max=2) * advantages * mask",
        "Detach": RATIO + "-ratio.clamp(max=2) * advantages * log_probs * mask",
        "wrong way": RATIO + "ratio.clamp(max=2).detach() * advantages * log_probs * mask",
        "outside the mask": RATIO + "-ratio.clamp(max=2).detach() * advantages * log_probs",
        "twice the advantage": RATIO + "-ratio * advantages * mask",
        "must reach log_probs": RATIO + "-ratio.clamp(max=2).detach() * advantages * mask",
        "a loss for each token": RATIO + "(-ratio * advantages).mean()",
    },
    "by_root": {
        "not by the root": "return mask / mask.sum()",
        "whatever its length": "return wb.aggregations.by_sequence(mask)",
        "Share it": LENGTHS + "return mask * n**0.5 / (n**1.5).sum()",
        "add up to 1": LENGTHS + "return (mask / n.sqrt()).nan_to_num()",
        "no tokens": LENGTHS + "return mask / n.sqrt() / n.sqrt().sum()",
    },
    "one_number": {
        "another number": "return float(answer in response)",
        "Words around": "return float(response.strip() == answer)",
        "ends in the answer": NUMBERS + "found[-1:] == [answer]",
        "begins with the answer": NUMBERS + "found[:1] == [answer]",
        "no number": NUMBERS + "all(number == answer for number in found)",
        "twice": NUMBERS + "found == [answer]",
    },
    "short_and_right": {
        "Wrong replies must tie": "return right - tokens / 100_000",
        "giving up pays": "return right * (1 - tokens / 100)",
        "the shorter": "return float(right)",
        "same length": "return -tokens",
    },
    "has_collapsed": {
        "mastered": "return (rewards.std(1) == 0).all()",
        "within each row": "return rewards.std() == 0",
        "One group still": "return (rewards.std(1) == 0).any()",
        "too hard": "return (rewards.std(1) == 0).all() and not rewards.all()",
        "have spread": "return 0 < rewards.mean() < 1",
    },
    "mean_and_variance": {
        "equally": MOMENTS + "x.mean(), x.var(correction=0)",
        "mean square": MOMENTS + "mean, w @ x**2",
        "standard deviation": MOMENTS + "mean, (w @ (x - mean) ** 2).sqrt()",
        "add the baseline": "baseline *= -1" + MOMENTS + "mean, w @ (x - mean) ** 2",
        "before you multiply": "baseline = 0" + MOMENTS + "mean, w @ (x - mean) ** 2",
    },
    "one_step": {
        "first state's": "return rewards + gamma * values.roll(-1) - values",
        "not its own": "return rewards + gamma * values[[*range(1, len(values)), -1]] - values",
        "expected before": "return rewards + gamma * torch.tensor([*values[1:], 0])",
        "next state is worth": "return rewards - values",
        "last included": "return rewards[:-1] + gamma * values[1:] - values[:-1]",
        "Discount": "return rewards + torch.tensor([*values[1:], 0]) - values",
    },
    "most_wins": {
        "can win too": "return sum(min(n, 2 ** (guesses - 1) - 1) "
        "for n in (opening - 1, numbers - opening))",
        "uses up": "return 1 + sum(min(n, 2**guesses - 1) "
        "for n in (opening - 1, numbers - opening))",
        "best opening": "return min(2**guesses - 1, numbers)",
        "Each further guess": "return 1 + min(opening - 1, 3) + min(numbers - opening, 3)",
    },
    "turn_credit": {
        "own baseline": LIVE + "sum(live[0][t:]) - mean([sum(e[t:]) for e in live])",
        "before turn t, which": LIVE + "sum(live[0]) - mean([sum(e) for e in live[1:]])",
        "only this turn's": LIVE + "live[0][t] - mean([e[t] for e in live[1:]])",
        "count as 0": LIVE + "sum(live[0][t:]) - mean([sum(e[t:]) for e in episodes[1:]])",
    },
}

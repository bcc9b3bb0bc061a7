"""Compare what an env does with what its specs say."""

from collections.abc import Iterator

from tensordict import TensorDict

from workbench.envs.acting import Policy, act, session
from workbench.envs.base import EnvBase
from workbench.envs.graph.transformed import INNER
from workbench.envs.records import FLAGS, REWARDS


def check_env_specs(
    env: EnvBase, steps: int = 20, policy: Policy | None = None, *, seed: int | None = None
) -> None:
    """Reset and step an env, and raise a `ValueError` that lists where it departs from its specs.

    Args:
        env: An env with an `observation_spec`, and an `action_spec` unless there is a policy.
        steps: How many steps to take. Episodes are reset as they end.
        policy: Its actions are checked too. By default they are random.
        seed: Seeds the env first.
    """
    spec = env.observation_spec
    if spec is None:
        raise ValueError(
            f"{type(env).__name__} has no observation_spec to check. "
            "Set one, as in: observation_spec = wb.Composite(observation=wb.Unbounded(4))."
        )

    def observed(td: TensorDict) -> Iterator[str]:
        return spec.problems(td.exclude(*FLAGS, *REWARDS, INNER), td.batch_size)

    def report(when: str, problems: Iterator[str]) -> list[str]:
        return [f"{when}: {problem}" for problem in problems]

    env.bind(policy)
    with session(policy):
        td = env.reset(seed=seed)
        found = report("reset", observed(td))
        for number in range(1, steps + 1):
            td, when = act(policy or env.rand_action, td), f"step {number}"
            if env.action_spec is not None:
                action = td.get("action", None)
                found += report(when, env.action_spec.problems(action, td.batch_size, "action"))
            try:
                td = env.step(td)
            except Exception:
                if not found:
                    raise
                break  # What was found is the likely cause.
            found += report(when, observed(td["next"]))
            if td["next", "reward"].isinf().any():
                found.append(f"{when}: 'reward' is infinite")
            if found:
                break
            td = env.advance(td)
    if found:
        raise ValueError(f"{type(env).__name__} departs from its specs:\n- " + "\n- ".join(found))

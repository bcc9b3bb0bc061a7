"""Compare what an env does with what its specs say."""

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

    def observed(when: str, td: TensorDict) -> list[str]:
        problems = spec.problems(td.exclude(*FLAGS, *REWARDS, INNER), td.batch_size)
        return [f"{when}: {problem}" for problem in problems]

    env.bind(policy)
    with session(policy):
        td = env.reset(seed=seed)
        found = observed("reset", td)
        for number in range(1, steps + 1):
            td, when = act(policy or env.rand_action, td), f"step {number}"
            if env.action_spec is not None:
                problems = env.action_spec.problems(td.get("action", None), td.batch_size, "action")
                found += [f"{when}: {problem}" for problem in problems]
            try:
                td = env.step(td)
            except Exception:
                if not found:
                    raise
                break  # What was found is the likely cause.
            found += observed(when, td["next"])
            if td["next", "reward"].isinf().any():
                found.append(f"{when}: 'reward' is infinite")
            if found:
                break
            td = env.advance(td)
    if found:
        raise ValueError(f"{type(env).__name__} departs from its specs:\n- " + "\n- ".join(found))

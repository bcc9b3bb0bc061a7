"""Solutions and hints for *The ChatHistory contract*. Token 0 is the stop token."""

from itertools import chain

from workbench.course import Exercise

_ONE = [([5, 6], [7, 0])]
_TWO = [*_ONE, ([5, 6, 7, 0, 8, 0, 6], [9, 0])]
_CUT_OFF = [([5], [7, 7]), ([5, 7, 7, 0, 8], [0]), ([5, 7, 7, 0, 8, 0, 6], [9])]


def trained_mask(turns):
    mask = []
    for prompt, response in turns:
        mask += [False] * (len(prompt) - len(mask)) + [True] * len(response)
    return mask


TRAINED_MASK = Exercise(
    trained_mask,
    lesson="The mask comes from who wrote each token, and never from which token it is.",
    cases={
        "Give one flag for each token of the last prompt and the last response.": (_ONE,),
        "A response begins where its own prompt ends.": (_TWO,),
        "The first reply was cut off, so the env wrote the 0 after it. Go by lengths.": (_CUT_OFF,),
    },
    mistakes={
        "Only the last reply is trained. The earlier ones, inside its prompt, were sampled too.": (
            lambda turns: trained_mask(turns[-1:])
        ),
        "Your mask is too long: each prompt already holds all of the turns before it.": (
            lambda turns: [flag for turn in turns for flag in trained_mask([turn])]
        ),
        "You train what the user said between the replies.": lambda turns: trained_mask(
            [(turns[0][0], [*turns[-1][0], *turns[-1][1]][len(turns[0][0]) :])]
        ),
        "You leave out the stop tokens that the model sampled. Stopping was a choice too.": (
            lambda turns: [
                flag and token != 0
                for flag, token in zip(trained_mask(turns), chain(*turns[-1]), strict=True)
            ]
        ),
    },
)


def keeps_contract(turns):
    full = []
    for prompt, response in turns:
        if prompt[: len(full)] != full:
            return False
        full = prompt + response
    return True


KEEPS_CONTRACT = Exercise(
    keeps_contract,
    lesson="The env may only append. That one test catches both a template that rewrites history "
    "and text that was tokenised again.",
    cases={
        "A single turn has no earlier turn to disagree with.": (_ONE,),
        "The env may add tokens after the last response: here, the user's next message.": (_TWO,),
        "A template dropped token 7 of the first reply. The next prompt must hold the response "
        "too.": ([*_ONE, ([5, 6, 0, 8], [9, 0])],),
        "The first reply was tokenised again, and 7 became 3. Compare ids, and not only lengths.": (
            [*_ONE, ([5, 6, 3, 0, 8], [9, 0])],
        ),
        "The first prompt changed, though the reply is still in its place.": (
            [*_ONE, ([5, 4, 7, 0, 8], [9, 0])],
        ),
        "Something was put in front. The earlier tokens must be at the very start.": (
            [*_ONE, ([4, 5, 6, 7, 0, 8], [9, 0])],
        ),
        "The third prompt has lost the second reply. Check each turn against the one before.": (
            [*_TWO, ([5, 6, 7, 0, 8, 0, 6, 0, 4, 4], [0])],
        ),
        "The second turn breaks the rule, though the third follows from it. Check every turn.": (
            [*_ONE, ([5, 6, 0], [9]), ([5, 6, 0, 9, 8], [0])],
        ),
        "These three turns only ever append.": (_CUT_OFF,),
    },
)
